#include <tuple>

#include "bitflock/kernels/parameters.h"
#include "bitflock/kernels/quantize.h"
#include "bitflock/kernels/statistics.h"
#include "tests/kernels/every_target.h"

namespace bitflock::kernels {
namespace {

constexpr std::size_t kChannels = 21;  // fills no whole vector
constexpr std::size_t kCount = 101 * kChannels;
constexpr CodeRange kRange{-100, 155, 100};

struct Codes {
  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(kCount);
  std::vector<std::int8_t> traces = std::vector<std::int8_t>(kCount);

  CodeOutput output() { return {codes, traces}; }

  template <class Steps>
  void expect_encoding_of(Steps steps) const {
    for (std::size_t i = 0; i < kCount; ++i) {
      const Encoded expected = encode(steps(i), kRange);
      ASSERT_EQ(codes[i], expected.code) << i;
      ASSERT_EQ(traces[i], expected.trace) << i;
    }
  }
};

TEST(Element, RoundsTiesToEvenAndClips) {
  EXPECT_EQ(encode(0.5F, kRange).code, 100);
  EXPECT_EQ(encode(1.5F, kRange).code, 102);
  EXPECT_EQ(encode(1e30F, kRange).code, 255);
  EXPECT_EQ(encode(-1e30F, kRange).code, 0);
  EXPECT_FLOAT_EQ(scale_slope(encode(2.2F, kRange).trace, {}), -0.2F);
}

TEST(Element, Bfloat16RoundsToNearestEven) {
  const auto through_bfloat16 = [](float value) {
    Bfloat16 narrowed{};
    narrow(value, narrowed);
    return widen(narrowed);
  };
  EXPECT_EQ(through_bfloat16(257), 256);
  EXPECT_EQ(through_bfloat16(257.5F), 258);
  EXPECT_EQ(through_bfloat16(-259), -260);
}

TEST(Quantize, EncodesAsTheScalarReference) {
  on_every_target([] {
    Random random(Key(1));
    std::vector<float> values = normals(kCount, random, 30);
    for (std::size_t i = 0; i < 50; ++i) values[i] = static_cast<float>(i) / 8;  // ties
    const std::vector<float> bias = normals(kChannels, random, 10);
    const std::vector<float> multiplier = normals(kChannels, random, 3);
    const auto left = bytes<std::uint8_t>(kCount, random);
    const auto right = bytes<std::uint8_t>(kCount, random);
    constexpr AddFactors kFactors{0.75F, 0.625F,
                                  -150};  // exact with or without a fused multiply-add
    Codes out;
    quantize(values, 0.25F, kRange, out.output());
    out.expect_encoding_of([&](auto i) { return values[i] / 0.25F; });
    requantize(values, {bias, multiplier, kRange}, out.output());
    out.expect_encoding_of(
        [&](auto i) { return (values[i] + bias[i % kChannels]) * multiplier[i % kChannels]; });
    add_codes(left, right, kFactors, kRange, out.output());
    out.expect_encoding_of([&](auto i) { return add_steps(left[i], right[i], kFactors); });
  });
}

template <class Real>
void check_way_back() {
  Random random(Key(2));
  Codes in;
  quantize(normals(kCount, random, 100), 1, kRange, in.output());
  std::vector<Real> gradient(kCount);
  dequantize(in.codes, 90, 0.013F, gradient);
  std::vector<Real> passed(kCount);
  std::vector<float> sums(kChannels);
  constexpr ClipSlopes kSlopes{-100, 155};
  const float scale_gradient = quantize_backward(gradient, in.traces, kSlopes, passed, sums);

  double expected_scale_gradient = 0;
  std::vector<double> expected_sums(kChannels);
  for (std::size_t i = 0; i < kCount; ++i) {
    Real expected{};
    narrow(static_cast<float>(in.codes[i] - 90) * 0.013F, expected);
    ASSERT_EQ(widen(gradient[i]), widen(expected));
    ASSERT_EQ(widen(passed[i]), was_clipped(in.traces[i]) ? 0 : widen(expected));
    expected_scale_gradient += widen(expected) * scale_slope(in.traces[i], kSlopes);
    expected_sums[i % kChannels] += widen(passed[i]);
  }
  EXPECT_NEAR(scale_gradient / expected_scale_gradient, 1, 1e-4);
  for (std::size_t c = 0; c < kChannels; ++c) EXPECT_NEAR(sums[c], expected_sums[c], 1e-3);
}

TEST(Quantize, DequantizesAndPassesGradientsAsTheScalarReference) {
  on_every_target(check_way_back<float>);
  on_every_target(check_way_back<Bfloat16>);
}

TEST(Parameters, OptimizersStepAsTheScalarReference) {
  on_every_target([] {
    Random random(Key(3));
    const std::vector<float> gradients = normals(kCount, random);
    std::vector<float> weights = normals(kCount, random);
    std::vector<float> means = normals(kCount, random);
    std::vector<float> powers(kCount, 0.5F);
    auto [expected, expected_means, expected_powers] = std::tuple(weights, means, powers);
    constexpr AdamWStep kAdamW{0.01F, 0.99F, 0.9F, 0.999F, 2, 1e-8F};
    constexpr SgdStep kSgd{0.1F, 0.01F, 0.9F};
    adamw(weights, gradients, means, powers, kAdamW);
    sgd(weights, gradients, means, kSgd);
    for (std::size_t i = 0; i < kCount; ++i) {
      adamw_update(expected[i], gradients[i], expected_means[i], expected_powers[i], kAdamW);
      sgd_update(expected[i], gradients[i], expected_means[i], kSgd);
    }
    EXPECT_EQ(std::tie(weights, means, powers),
              std::tie(expected, expected_means, expected_powers));
  });
}

TEST(Parameters, FiltersRoundToTheirCodesWithinThePairLimit) {
  on_every_target([] {
    Random random(Key(4));
    const std::vector<float> original = normals(kCount, random, 30);
    std::vector<float> weights = original;
    limit_pair_sums(weights, 63.95F);
    std::vector<std::int8_t> codes(kCount);
    std::vector<float> values(kCount);
    quantize_filter(weights, 0.5F, {-127, 127, 0}, codes, values);
    for (std::size_t i = 0; i + 1 < kCount; ++i) {
      ASSERT_EQ(codes[i], std::clamp(std::nearbyint(weights[i] * 2), -127.0F, 127.0F));
      ASSERT_EQ(values[i], static_cast<float>(codes[i]) / 2);
      ASSERT_LE(std::abs(codes[i] + codes[i ^ 1U]), 128);
      ASSERT_EQ(weights[i] == original[i], std::abs(original[i] + original[i ^ 1U]) <= 63.95F);
    }
  });
}

TEST(Statistics, CountsEveryValueButZeroInItsBin) {
  on_every_target([] {
    Random random(Key(5));
    std::vector<float> values = {-16, 48};
    std::vector<std::int64_t> expected(64);
    expected.front() = expected.back() = 1;
    for (std::size_t i = 0; i < kCount; ++i) {
      const std::int64_t bin = random.below(64);
      values.insert(values.end(), {static_cast<float>(bin) - 15.5F, 0});
      ++expected[bin];
    }
    const Extent extent = extent_with_zero(values);
    EXPECT_EQ(std::pair(extent.min, extent.max), std::pair(-16.0F, 48.0F));
    std::vector<std::int64_t> bins(64);
    count_nonzero_into_bins(values, extent, bins);
    EXPECT_EQ(bins, expected);
  });
}

TEST(Statistics, NoticesAnyValueThatIsNotFinite) {
  on_every_target([] {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      for (const std::size_t place : {0, 17, 36}) {
        std::vector<float> values(37, 1);
        values[place] = bad;
        EXPECT_EQ(extent_with_zero(values).max, INFINITY);
      }
    }
  });
}

}  // namespace
}  // namespace bitflock::kernels
