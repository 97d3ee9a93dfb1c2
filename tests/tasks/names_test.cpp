#include <gmock/gmock.h>

#include <set>

#include "bitflock/tasks/prediction_folder.h"

namespace bitflock {
namespace {

using testing::ElementsAre;

TEST(DistinctStems, OnlyThoseThatShareOneGetALongerName) {
  EXPECT_THAT(distinct_stems({"/d/a/x.png", "/d/b/x.png", "/d/b/x_2.png"}),
              ElementsAre("a__x", "b__x", "x_2"));
  EXPECT_THAT(distinct_stems({"x.png", "x.jpg", "y.png"}), ElementsAre("x.png", "x.jpg", "y"));
  EXPECT_THAT(distinct_stems({"a/x.png", "b/x.png", "c/a__x.jpg"}),
              ElementsAre("a__x.png", "b__x", "c__a__x.jpg"));
  EXPECT_THAT(distinct_stems({"x.png", "./x.png"}), ElementsAre("x.png", "x.png~2"));
}

TEST(DistinctStems, ManyOfOneStemTakeAFewSpellingsEach) {
  constexpr std::size_t kCount = 50000;
  std::size_t spelled = 0;
  const Names names = distinct_names(kCount, 3, [&](std::size_t, int) {
    ++spelled;
    return "frame";
  });
  EXPECT_EQ(spelled, 3 * kCount);
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), kCount);
  EXPECT_EQ(names.back(), "frame~50000");
}

}  // namespace
}  // namespace bitflock
