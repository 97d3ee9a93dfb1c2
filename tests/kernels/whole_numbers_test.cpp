// Kernels on whole numbers, whose results are the same on every CPU.

#include <numeric>

#include "bitflock/kernels/exact_product.h"
#include "bitflock/kernels/resample.h"
#include "bitflock/kernels/rows.h"
#include "tests/kernels/every_target.h"

namespace bitflock::kernels {
namespace {

TEST(ExactProduct, IsTheDefinitionOnRandomShapes) {
  Random random(Key(1));
  for (int trial = 0; trial < 20; ++trial) {
    const std::int64_t length = 1 + random.below(100);
    const std::int64_t count = 1 + random.below(12);
    const auto vectors = [&](std::int64_t number) {
      const std::vector<std::int8_t> narrow = bytes<std::int8_t>(number * length, random);
      std::vector<std::int16_t> values;
      for (const std::int8_t value : narrow)
        values.push_back(static_cast<std::int16_t>(value * 25));
      return values;
    };
    const std::vector<std::int16_t> rows = vectors(5);
    const std::vector<std::int16_t> filters = vectors(count);
    std::vector<std::int32_t> expected;
    for (std::int64_t i = 0; i < 5 * count; ++i) {
      const auto row = std::span(rows).subspan(i / count * length, length);
      expected.push_back(
          std::inner_product(row.begin(), row.end(), &filters[i % count * length], 0));
    }
    on_every_target([&] {
      std::vector<std::int32_t> sums(expected.size());
      exact_product(rows, filters, length, sums);
      EXPECT_EQ(sums, expected);
    });
  }
}

TEST(Resample, MixesNeighboursByTheirWeights) {
  constexpr std::int64_t kWidth = 22;
  constexpr std::int32_t kQuarter = 1 << (kResampleBits - 2);
  Resampling how{.most = 2};
  for (std::int64_t first = 0; first < kWidth; first += 2) {
    how.firsts.push_back(first);
    how.counts.push_back(2);
    how.weights.insert(how.weights.end(), {kQuarter, 3 * kQuarter});
  }
  Random random(Key(2));
  const std::vector<std::uint8_t> image = bytes<std::uint8_t>(kWidth * kWidth * 3, random);
  const auto halved = [&](std::size_t apart) {
    std::vector<std::uint8_t> result(image.size() / 2);
    for (std::size_t i = 0; i < result.size(); ++i) {
      const std::size_t first = i + i / apart * apart;
      result[i] = static_cast<std::uint8_t>((image[first] + 3 * image[first + apart] + 2) / 4);
    }
    return result;
  };
  on_every_target([&] {
    std::vector<std::uint8_t> resized(image.size() / 2);
    resample_across(how, 3, kWidth, image, resized);
    EXPECT_EQ(resized, halved(3));
    resample_down(how, kWidth * 3, image, resized);
    EXPECT_EQ(resized, halved(kWidth * 3));
  });
}

TEST(RowKernels, LookUpReadsTheTable) {
  Random random(Key(3));
  ByteTable table{};
  std::ranges::copy(bytes<std::uint8_t>(table.size(), random), table.begin());
  const std::vector<std::uint8_t> codes = bytes<std::uint8_t>(1001, random);
  std::vector<std::uint8_t> expected;
  for (const std::uint8_t code : codes) expected.push_back(table.at(code));
  on_every_target([&] {
    std::vector<std::uint8_t> results(codes.size());
    look_up(table, codes, results.data());
    EXPECT_EQ(results, expected);
  });
}

}  // namespace
}  // namespace bitflock::kernels
