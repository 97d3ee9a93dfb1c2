#include <gmock/gmock.h>

#include "bitflock/run/recipe.h"
#include "bitflock/run/sweep_plan.h"
#include "tests/support.h"

namespace bitflock {
namespace {

using testing::HasSubstr;

Job job_with(const Names& assignments) {
  Job job{.model = "/m.onnx", .data = "/images"};
  for (const std::string& word : assignments) job.given.insert(Settings::parse_assignment(word));
  return job;
}

// Any base that it extends is the recipe itself.
Recipe recipe_from(const std::string& text, const Names& assignments = {}) {
  return Recipe::parse(text, "/recipe.yaml", job_with(assignments),
                       [&](const fs::path&) { return text; });
}

TEST(Recipe, AMistakeIsNamedWithItsLine) {
  for (const auto& [text, expected] : std::vector<std::pair<std::string, std::string>>{
           {"", "no YAML map"},
           {",", "no YAML map"},
           {"seed: 1", "needs a line such as 'stages:"},
           {"stages: [qat\nseed: 1", "line 2: not valid YAML"},
           {"stages: [qat]\n---\n# more\nseed: 1", "line 4: a second document begins"},
           {"extends: recipe.yaml", "extends itself"},
           {"stages: [quat]", "line 1: unknown stage 'quat'"},
           {"stages: [qat]\ntrain:\n  epoch: 1", "line 3: unknown setting 'train.epoch'; did you"},
           {"stages: [qat]\nseed: 1\nseed: 2", "line 3: 'seed' is given twice"},
           {"stages: [qat]\ntrain.batch: [1]", "train.batch must be"},
           {"format: 99\nstages: [qat]", "upgrade bitflock"}})
    EXPECT_THAT(error_of([&bytes = text] { recipe_from(bytes); }), HasSubstr(expected));
}

TEST(Recipe, MeansTheSameHoweverItWasSaved) {
  const std::string plain = recipe_from("stages:\n  - train:\n      train.steps: 3\n").text();
  const std::string windows = "stages:\r\n  - train:  \r\n\r\n      train.steps: 3\r\n";
  std::string utf16 = "\xff\xfe";
  for (const char letter : windows) utf16 += {letter, '\0'};
  for (const std::string& saved : Names{windows, "\xef\xbb\xbf" + windows, "# caf\xe9\n" + windows,
                                        utf16, "stages:\n\t- train:\n\t\ttrain.steps:\t3\t\n",
                                        "stages:\n  - train:\n\ttrain.steps: 3\n        seed: 0\n"})
    EXPECT_EQ(recipe_from(saved).text(), plain);
}

TEST(Recipe, ItsOwnTextGivesItBack) {
  const Recipe recipe =
      recipe_from("stages: [train: {train.lr: 1e-7}, qat, eval]",
                  {"data.augment=[]", "quant.percentile=99.123456789", "train.head=new"});
  EXPECT_EQ(recipe_from(recipe.text()).fixed_facts().bytes(), recipe.fixed_facts().bytes());
  EXPECT_TRUE(recipe.stages[0].settings.is("train.head", "new"));
  EXPECT_FALSE(recipe.stages[1].settings.has("train.head"));
  EXPECT_FALSE(recipe.is_final(0));
  EXPECT_TRUE(recipe.is_final(1));
}

TEST(Recipe, ANearerSourceReplacesTheOtherWayOfSayingIt) {
  const Recipe recipe = recipe_from("stages: [qat: {train.steps: 5}]\ndata.mean: 0.5\ndata.std: 2",
                                    {"train.epochs=2", "data.normalize=unit"});
  for (const char* key : {"train.steps", "data.mean", "data.std"})
    EXPECT_FALSE(recipe.stages[0].settings.has(key)) << key;
}

std::vector<Variation> swept(const Names& sweeps, const Names& assignments = {}) {
  Job job = job_with(assignments);
  job.sweeps = sweeps;
  return variations_of(job);
}

TEST(Sweep, HasARunForEachCombination) {
  const std::vector<Variation> runs = swept({"seed=1,2", "data.augment=[],[crop,flip]"});
  ASSERT_EQ(runs.size(), 4);
  EXPECT_EQ(runs[1].folder, "2-seed=1-data.augment=crop_flip");
  EXPECT_EQ(runs[2].job.settings.integer("seed"), 2);
  EXPECT_EQ(runs[2].job.settings.spelled("data.augment"), "[]");
}

TEST(Sweep, AMistakeIsNamed) {
  EXPECT_THAT(error_of([] { swept({"seed"}); }), HasSubstr("such as seed=1,2,3"));
  EXPECT_THAT(error_of([] { swept({"sead=1,2"}); }), HasSubstr("did you mean 'seed'"));
  EXPECT_THAT(error_of([] { swept({"seed=1,,2"}); }), HasSubstr("must be a whole number"));
  EXPECT_THAT(error_of([] { swept({"seed=1,2"}, {"seed=3"}); }),
              HasSubstr("cannot be given again"));
  EXPECT_THAT(error_of([] { swept({fmt::format("seed={}", fmt::join(Ints(1001, 1), ","))}); }),
              HasSubstr("limit of 1000 runs"));
}

}  // namespace
}  // namespace bitflock
