#include "bitflock/quant/ranges.h"

#include "tests/support.h"

namespace bitflock {
namespace {

Histogram histogram_of(const at::Tensor& values) {
  Histogram histogram{kernels::extent_with_zero(elements<float>(values)), Ints(Histogram::kBins),
                      (values == 0).sum().item<std::int64_t>()};
  kernels::count_nonzero_into_bins(elements<float>(values), histogram.extent, histogram.counts);
  return histogram;
}

at::Tensor heavy_tailed(std::uint64_t seed) {
  return noise({200000}, seed) * (noise({200000}, seed + 50) * 0.4).exp();
}

double squared_error(const at::Tensor& values, Extent range, int levels) {
  const double step = (range.max - range.min) / static_cast<double>(levels - 1);
  const at::Tensor rounded =
      ((values - range.min) / step).round().clamp(0, levels - 1) * step + range.min;
  return (rounded - values).square().mean().item<double>();
}

TEST(Ranges, PercentileMatchesLibTorchsQuantile) {
  for (const at::Tensor& values : {heavy_tailed(1), heavy_tailed(2).relu()}) {
    const Histogram histogram = histogram_of(values);
    const Extent range = percentile_range(histogram, 99);
    const double bin = (histogram.extent.max - histogram.extent.min) / Histogram::kBins;
    EXPECT_NEAR(range.max, values.quantile(0.99).item<double>(), bin);
    EXPECT_NEAR(range.min, values.quantile(0.01).item<double>(), bin);
  }
}

TEST(Ranges, MseIsAsGoodAsTryingRangesOnTheValuesThemselves) {
  for (const int levels : {16, 256}) {
    for (const at::Tensor& values : {heavy_tailed(3), heavy_tailed(4).relu()}) {
      const Histogram histogram = histogram_of(values);
      double least = INFINITY;
      for (int share = 1; share <= 40; ++share) {
        const float factor = static_cast<float>(share) / 40;
        least = std::min(
            least,
            squared_error(values, {histogram.extent.min * factor, histogram.extent.max * factor},
                          levels));
      }
      EXPECT_LT(squared_error(values, mse_range(histogram, levels), levels), 1.03 * least);
    }
  }
}

TEST(Ranges, EntropyDropsAnOutlierAndKeepsTheBulk) {
  const at::Tensor bulk = noise({200000}, 5).relu();
  const Extent range = entropy_range(
      histogram_of(at::cat({bulk, at::full({1}, 30.0), at::full({50000}, 0.3)})), 256);
  EXPECT_EQ(range.min, 0);
  EXPECT_GT(range.max, 3);
  EXPECT_LT(range.max, 8);
}

TEST(Ranges, AConstantTensorKeepsItsValue) {
  for (const float value : {0.0F, 2.5F, -1e-30F, 3e38F}) {
    const Histogram histogram = histogram_of(at::full({100}, value));
    for (const Extent range : {percentile_range(histogram, 99.9), mse_range(histogram, 256),
                               entropy_range(histogram, 256)}) {
      EXPECT_NEAR(range.min, std::min(value, 0.0F), 0.001 * std::abs(value));
      EXPECT_NEAR(range.max, std::max(value, 0.0F), 0.001 * std::abs(value));
    }
  }
}

}  // namespace
}  // namespace bitflock
