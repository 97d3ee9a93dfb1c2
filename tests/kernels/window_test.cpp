#include <algorithm>
#include <cmath>

#include "bitflock/kernels/float_backward.h"
#include "bitflock/kernels/integer_conv.h"
#include "bitflock/kernels/max_pool.h"
#include "tests/kernels/convolutions.h"

namespace bitflock::kernels {
namespace {

void expect_close(const std::vector<float>& actual, const std::vector<double>& expected) {
  const double largest =
      std::abs(std::ranges::max(expected, {}, [](double value) { return std::abs(value); }));
  // The transforms' factors of up to 8 cost about a digit of float's seven.
  for (std::size_t i = 0; i < actual.size(); ++i)
    ASSERT_NEAR(actual[i], expected[i], 3e-5 * largest) << i;
}

void expect_exact_sums(const ConvShape& shape, const std::vector<std::uint8_t>& codes,
                       int zero_point, const std::vector<std::int8_t>& filters) {
  std::vector<int> expected(outputs(shape));
  for_each_product(shape, [&](auto output, auto input, auto weight) {
    expected[output] += (codes[input] - zero_point) * filters[weight];
  });
  on_every_target([&] {
    std::vector<float> sums(outputs(shape));
    integer_conv(shape, codes, zero_point, pack_filters(shape, filters), sums);
    ASSERT_EQ(sums, std::vector<float>(expected.begin(), expected.end()));
  });
}

void expect_exact_sums(const ConvShape& shape, Random& random) {
  const auto codes = bytes<std::uint8_t>(inputs(shape), random);
  const auto filters = bytes<std::int8_t>(weights(shape), random);
  expect_exact_sums(shape, codes, static_cast<int>(random.below(256)), filters);
}

ConvShape winograd_shape(std::int64_t batch, std::int64_t least_channels, Random& random) {
  return {batch, least_channels + 16 * random.below(3), 16 * (1 + random.below(3)),
          1,     random_sweep(random, 3, 1, 1),         random_sweep(random, 3, 1, 1)};
}

TEST(IntegerConv, IsExactOnRandomShapes) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random{Key(seed)};
    const bool depthwise = seed % 4 == 0;
    const std::int64_t groups = 1 + random.below(depthwise ? 30 : 1 + seed % 3);
    const auto per_group = [&] { return groups * (depthwise ? 1 : 1 + random.below(36)); };
    expect_exact_sums({1 + random.below(3), per_group(), per_group(), groups, any_sweep(random),
                       any_sweep(random)},
                      random);
    if (seed < 10) expect_exact_sums(winograd_shape(1 + seed / 2, 32, random), random);
  }
}

TEST(IntegerConv, IsExactOnTheLargestSums) {
  const Sweep sweep{4, 4, 3, 1, 1, 1, 1};
  for (const std::int64_t channels : {1024, 2048}) {
    const ConvShape shape{1, channels, 16, 1, sweep, sweep};
    expect_exact_sums(shape, std::vector<std::uint8_t>(inputs(shape), 255), 0,
                      std::vector<std::int8_t>(weights(shape), -128));
  }
}

template <class Kernel>
void expect_gradients(Kernel kernel, const ConvShape& shape, bool of_input, bool of_weights,
                      Random& random) {
  const auto codes = bytes<std::uint8_t>(inputs(shape), random);
  const std::vector<float> filters = normals(weights(shape), random);
  const std::vector<float> gradient = normals(outputs(shape), random);
  std::vector<double> expected_input(inputs(shape));
  std::vector<double> expected_weights(weights(shape));
  for_each_product(shape, [&](auto output, auto input, auto weight) {
    expected_input[input] += gradient[output] * filters[weight];
    expected_weights[weight] += gradient[output] * (codes[input] - 100) * 0.5;
  });
  on_every_target([&] {
    std::vector<float> for_input(of_input ? inputs(shape) : 0, NAN);
    std::vector<float> for_weights(of_weights ? weights(shape) : 0, NAN);
    kernel(shape, {codes, 100, 0.5F, filters, gradient, for_input, for_weights});
    expect_close(for_input, expected_input);
    expect_close(for_weights, expected_weights);
  });
}

TEST(ConvBackward, GivesTheGradientsOfTheDefinition) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Random random{Key(seed)};
    const bool of_input = seed % 3 != 1;
    const bool of_weights = seed % 3 != 2;
    expect_gradients(winograd_backward, winograd_shape(1 + seed, 16, random), of_input, of_weights,
                     random);
    const std::int64_t channels = (of_input ? 16 : 1) * (1 + random.below(3));
    expect_gradients(
        direct_backward,
        {1 + seed, channels, 1 + random.below(40), 1, any_sweep(random), any_sweep(random)},
        of_input, of_weights, random);
  }
}

TEST(MaxPool, SendsEachGradientToTheFirstLargestCode) {
  on_every_target([] {
    for (int seed = 0; seed < 20; ++seed) {
      Random random{Key(seed)};
      const std::int64_t channels = 1 + random.below(70);
      const ConvShape shape{2, channels, channels, channels, any_sweep(random), any_sweep(random)};
      auto codes = bytes<std::uint8_t>(inputs(shape), random);
      for (std::uint8_t& code : codes) code &= 0xc0U;  // many ties
      std::vector<std::int64_t> source(outputs(shape), -1);
      for_each_product(shape, [&](auto output, auto input, auto /*weight*/) {
        if (source[output] < 0 || codes[input] > codes[source[output]]) source[output] = input;
      });
      std::vector<std::uint8_t> largest(outputs(shape));
      std::vector<std::uint8_t> winners(outputs(shape));
      max_pool(shape, codes, largest, winners);
      const std::vector<float> gradient = normals(outputs(shape), random);
      std::vector<double> expected(inputs(shape));
      for (std::size_t i = 0; i < source.size(); ++i) {
        ASSERT_EQ(largest[i], codes[source[i]]);
        expected[source[i]] += gradient[i];
      }
      std::vector<float> spread(inputs(shape), NAN);
      max_pool_backward(shape, winners, gradient, spread);
      expect_close(spread, expected);
    }
  });
}

}  // namespace
}  // namespace bitflock::kernels
