#include <gmock/gmock.h>

#include <set>

#include "bitflock/base/files.h"
#include "bitflock/base/random.h"
#include "bitflock/base/settings.h"
#include "bitflock/base/text.h"
#include "tests/support.h"

namespace bitflock {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Random, FirstKeyIsSplitMix64sFirstOutput) { EXPECT_EQ(Key(0).bits(), 0xe220a8397b1dcdafU); }

TEST(Random, EveryPathGivesAnotherKey) {
  std::set<std::uint64_t> seen;
  for (int seed = 0; seed < 20; ++seed) {
    for (int step = 0; step < 20; ++step) {
      for (int place = 0; place < 20; ++place) seen.insert(Key(seed).with(step).with(place).bits());
    }
  }
  EXPECT_EQ(seen.size(), 8000);
}

TEST(Random, PermutationsHoldEveryIndexOnce) {
  for (const std::int64_t count : {1, 2, 3, 16, 17, 255, 1000}) {
    std::set<std::int64_t> seen;
    for (std::int64_t index = 0; index < count; ++index)
      seen.insert(permuted(Key(count), count, index));
    EXPECT_EQ(seen.size(), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
  }
}

TEST(Random, PermutationsFavourNoPlace) {
  std::vector<int> firsts(10);
  for (int seed = 0; seed < 10000; ++seed) ++firsts[permuted(Key(seed), 10, 0)];
  for (const int count : firsts) EXPECT_NEAR(count, 1000, 120);  // four standard deviations
}

TEST(Random, NormalNumbersHaveUnitVariance) {
  const at::Tensor values = noise({40000}, 1);
  EXPECT_NEAR(values.mean().item<double>(), 0, 0.02);
  EXPECT_NEAR(values.std().item<double>(), 1, 0.02);
}

TEST(Settings, TakesTheSpellingsThatPeopleType) {
  Settings::Changes changes;
  for (const char* typed :
       {"++train.lr=1e-3", "+data.mean=[0.5, 0.25,1]", "data.size=224,160",
        "quant.per_channel=False", "quant.calibrator='MAX'", "data.augment=[]"}) {
    changes.insert(Settings::parse_assignment(typed));
  }
  const Settings settings(changes);
  EXPECT_EQ(settings.real("train.lr"), 0.001);
  EXPECT_THAT(settings.list<double>("data.mean"), ElementsAre(0.5, 0.25, 1));
  EXPECT_THAT(settings.list<std::int64_t>("data.size"), ElementsAre(224, 160));
  EXPECT_FALSE(settings.boolean("quant.per_channel"));
  EXPECT_EQ(settings.text("quant.calibrator"), "max");
  EXPECT_TRUE(settings.list<std::string>("data.augment").empty());
}

TEST(Settings, SuggestsTheNearestKey) {
  for (const char* typed : {"train.epoch=1", "trian.epochs=1", "epochs=1", "Train.Epochs=1"}) {
    EXPECT_THAT(error_of([&] { Settings::parse_assignment(typed); }), HasSubstr("'train.epochs'?"));
  }
}

TEST(Settings, RefusesBadValuesByName) {
  for (const std::string typed :
       {"train.batch=0", "train.batch=1.5", "train.lr=nan", "train.lr=", "data.std=[1,0,1]",
        "quant.calibrator=best", "seed=99999999999999999999"}) {
    EXPECT_THAT(error_of([&] { Settings::parse_assignment(typed); }),
                HasSubstr(typed.substr(0, typed.find('=')) + " must be"));
  }
}

TEST(Settings, FillingKeepsWhatTheUserSet) {
  Settings settings;
  settings.set("train.batch", "7");
  settings.fill("train.batch", "64");
  settings.fill("train.slice", "16");
  EXPECT_EQ(settings.integer("train.batch"), 7);
  EXPECT_EQ(settings.integer("train.slice"), 16);
}

TEST(Facts, NameTheFirstDifference) {
  const auto facts = [](const std::vector<std::pair<std::string, std::string>>& listed) {
    Facts made;
    for (const auto& [name, value] : listed) made.add(name, value);
    return made;
  };
  const auto difference = [&](const Facts& other) {
    const auto found = Facts::difference(facts({{"a", "1"}, {"b", ""}}), other);
    return found
               ? found->name + ":" + found->first.value_or("-") + ":" + found->second.value_or("-")
               : "none";
  };
  EXPECT_EQ(difference(facts({{"a", "1"}, {"b", ""}})), "none");
  EXPECT_EQ(difference(facts({{"a", "2"}, {"b", "3"}})), "a:1:2");
  EXPECT_EQ(difference(facts({{"a", "1"}})), "b::-");
  EXPECT_EQ(difference(facts({{"new", "0"}, {"a", "1"}, {"b", ""}})), "new:-:0");
}

TEST(Text, DecodesTheUsualEncodings) {
  using namespace std::string_view_literals;
  for (const std::string_view bytes :
       {"n\xc3\xa9"sv, "\xef\xbb\xbfn\xc3\xa9"sv, "\xff\xfen\0\xe9\0"sv, "\xfe\xff\0n\0\xe9"sv}) {
    EXPECT_EQ(decode_text(bytes), "n\xc3\xa9");
  }
}

TEST(Files, AFailedWriteKeepsTheOldContent) {
  const fs::path path = fs::path(testing::TempDir()) / fmt::format("bitflock-{}", ::getpid());
  write_file(path, "old");
  fs::create_directory(path.string() + ".partial");
  EXPECT_THAT(error_of([&] { write_file(path, "new"); }), HasSubstr(path.string()));
  EXPECT_EQ(read_file(path, "file"), "old");
  fs::remove(path.string() + ".partial");
  fs::remove(path);
}

TEST(Text, ANameThatIsNotUtf8IsShownWithReplacementMarks) {
  EXPECT_EQ(as_utf8("caf\xe9.png"), "caf\ufffd.png");
  EXPECT_EQ(as_utf8("\u0800\ud7ff\U00010000\U0010ffff"), "\u0800\ud7ff\U00010000\U0010ffff");
}

TEST(Files, NamesInAnotherEncodingAreRefusedWithTheirLine) {
  const fs::path path = fs::path(testing::TempDir()) / fmt::format("names-{}", ::getpid());
  for (const char* bytes : {"tea\ncaf\xe9\n", "tea\n\xe0\x86\xa1", "tea\nna\xefve"}) {
    write_file(path, bytes);
    EXPECT_THAT(error_of([&] { read_text(path, "class list"); }), HasSubstr("line 2 is not UTF-8"));
  }
  fs::remove(path);
}

}  // namespace
}  // namespace bitflock
