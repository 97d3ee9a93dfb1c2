#include "bitflock/quant/min_cut.h"

#include "tests/support.h"

namespace bitflock {
namespace {

TEST(MinCut, NoOtherAnswersAreCheaper) {
  constexpr std::int64_t kChoices = 9;
  for (int seed = 0; seed < 200; ++seed) {
    Random random{Key(seed)};
    MinCut cut;
    for (int i = 2; i < kChoices; ++i) cut.add_choice();
    std::vector<std::tuple<std::size_t, std::size_t, double>> charges;
    for (int i = 0; i < 25; ++i) {
      const auto [yes, no, cost] =
          charges.emplace_back(random.below(kChoices), random.below(kChoices), random.uniform());
      cut.charge(yes, no, cost);
    }
    cut.imply(2, 3);
    const auto cost_of = [&](const auto& answer) {
      double total = answer(2) && !answer(3) ? HUGE_VAL : 0;
      for (const auto& [yes, no, cost] : charges) total += answer(yes) && !answer(no) ? cost : 0;
      return total;
    };
    double least = HUGE_VAL;
    for (unsigned bits = 1; bits < 1U << kChoices; bits += 4)
      least =
          std::min(least, cost_of([&](std::size_t choice) { return (bits >> choice & 1U) != 0; }));
    const std::vector<bool> answers = cut.solve();
    EXPECT_NEAR(cost_of([&](std::size_t choice) -> bool { return answers[choice]; }), least, 1e-9)
        << seed;
  }
}

}  // namespace
}  // namespace bitflock
