#include "bitflock/kernels/nearest.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/every_target.h"

namespace bitflock::kernels {
namespace {

// Whole numbers, so that sums are exact and ties are common.
std::vector<float> small_numbers(std::size_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.below(7) - 3);
  return values;
}

TEST(Nearest, FindsTheFirstOfTheLeast) {
  Random random(Key(1));
  for (int trial = 0; trial < 40; ++trial) {
    const std::size_t length = 1 + random.below(20);
    const std::size_t rows = 1 + random.below(11);
    const std::size_t count = kCodewordMultiple * (1 + random.below(4));
    const std::vector<float> points = small_numbers(rows * length, random);
    const std::vector<float> columns = small_numbers(length * count, random);
    std::vector<float> offsets = small_numbers(count, random);
    std::fill(offsets.end() - random.below(kCodewordMultiple), offsets.end(), HUGE_VALF);
    std::vector<std::int32_t> expected;
    for (std::size_t row = 0; row < rows; ++row) {
      std::vector<float> costs = offsets;
      for (std::size_t i = 0; i < columns.size(); ++i)
        costs[i % count] += points[row * length + i / count] * columns[i];
      expected.push_back(
          static_cast<std::int32_t>(std::ranges::min_element(costs) - costs.begin()));
    }
    on_every_target([&] {
      std::vector<std::int32_t> found(rows);
      find_least(points, columns, offsets, found);
      EXPECT_EQ(found, expected);
    });
  }
}

}  // namespace
}  // namespace bitflock::kernels
