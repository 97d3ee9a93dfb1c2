#include "bitflock/stages/candidates.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "bitflock/base/random.h"

namespace bitflock {
namespace {

// A model that is accurate down to one width, by some of the means.
struct MadeUpModel {
  double least_good;
  Means first_good = Means::calibration;

  [[nodiscard]] std::vector<Candidate> search(const Goal& goal) const {
    std::vector<Candidate> tried;
    while (const std::optional<Attempt> next = goal.next_after(tried)) {
      const auto [keep, means] = *next;
      const bool is_good = keep >= least_good && (means == Means::pruning || means >= first_good);
      tried.push_back({*next, Rating{1 - keep, is_good ? 1.0 : -1.0}, 0, std::llround(1000 * keep),
                       keep * (means == Means::mixed_precision ? 0.6 : 0.5)});
    }
    return tried;
  }
};

std::vector<double> widths_among(const std::vector<Candidate>& tried) {
  std::vector<double> widths;
  for (const Candidate& one : tried) {
    if (one.attempt.means == Means::pruning) widths.push_back(one.attempt.keep);
  }
  return widths;
}

TEST(Search, HalvesAndThenBisects) {
  const Goal goal{.narrowest = 0.1, .tries = 9};
  EXPECT_THAT(widths_among(MadeUpModel{0.65}.search(goal)), testing::ElementsAre(0.5, 0.7, 0.59));
  EXPECT_THAT(widths_among(MadeUpModel{0}.search(goal)),
              testing::ElementsAre(0.5, 0.25, 0.12, 0.1));
}

TEST(Search, TrainsOnlyIfCheaperMeansFailOrAreSlow) {
  const Goal goal;
  EXPECT_EQ(MadeUpModel{1}.search(goal).size(), 1);
  const std::vector<Candidate> tried = MadeUpModel{1, Means::mixed_precision}.search(goal);
  ASSERT_EQ(tried.size(), 3);
  EXPECT_EQ(goal.best_of(tried)->attempt.means, Means::qat);
}

TEST(Search, UnderACapFindsTheWidestThatFits) {
  const Goal goal{.seeks_least_cost = false, .most_bytes = 400, .narrowest = 0.1, .tries = 9};
  EXPECT_EQ(goal.best_of(MadeUpModel{0}.search(goal))->attempt.keep, 0.39);
  // Its first guess is too narrow for this one.
  const Goal both{.most_bytes = 400, .narrowest = 0.1, .tries = 9};
  EXPECT_EQ(both.best_of(MadeUpModel{0.39}.search(both))->attempt.keep, 0.39);
}

TEST(Search, KeepsItsBoundsAndTriesNothingTwice) {
  Random random(Key(0));
  const auto share = [&] { return static_cast<double>(1 + random.below(100)) / 100; };
  for (int round = 0; round < 2000; ++round) {
    const auto [narrowest, widest] = std::minmax({share(), round % 2 == 0 ? 1 : share()});
    const Goal goal{round % 3 > 0, round % 5 > 0 ? INT64_MAX : 300, widest, narrowest,
                    1 + round % 7};
    const auto tried = MadeUpModel{share(), static_cast<Means>(1 + random.below(3))}.search(goal);
    ASSERT_LE(std::ssize(widths_among(tried)), goal.tries);
    for (const Candidate& one : tried) {
      ASSERT_TRUE(one.attempt.keep >= narrowest && one.attempt.keep <= widest);
      ASSERT_EQ(std::ranges::count(tried, one.attempt, &Candidate::attempt), 1);
      ASSERT_EQ(Candidate::from(one.stored()).stored(), one.stored());
    }
  }
}

}  // namespace
}  // namespace bitflock
