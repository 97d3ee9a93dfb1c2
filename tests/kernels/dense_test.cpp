// The dense and depthwise kernels against the definition of a convolution, on random shapes.

#include <algorithm>
#include <cmath>

#include "bitflock/kernels/dense_conv.h"
#include "bitflock/kernels/depthwise.h"
#include "bitflock/kernels/instruction_set.h"
#include "tests/kernels/convolutions.h"

namespace bitflock::kernels {
namespace {

using Doubles = std::vector<double>;
constexpr double kBfloat16Error = 0.005;
constexpr double kFloatError = 1e-5;

template <class Real>
std::vector<Real> narrowed(const std::vector<float>& values) {
  std::vector<Real> narrow_values(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) narrow(values[i], narrow_values[i]);
  return narrow_values;
}

template <class Real>
std::vector<Real> poisoned(std::size_t count) {
  return narrowed<Real>(std::vector<float>(count, NAN));
}

template <class Real>
double error_of(const std::vector<Real>& actual, const Doubles& expected) {
  double wrong = 0;
  double right = 1e-30;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    wrong += std::pow(widen(actual[i]) - expected[i], 2);
    right += expected[i] * expected[i];
  }
  return std::sqrt(wrong / right);
}

// A layer whose real input and weights are whole numbers, which bfloat16 holds exactly.
struct Layer {
  Layer(const ConvShape& of, Random& random)
      : shape(of),
        zero_point(static_cast<int>(random.below(2) * random.below(256))),
        codes(bytes<std::uint8_t>(inputs(of), random)),
        filters(bytes<std::int8_t>(weights(of), random)),
        gradient(normals(outputs(of), random)),
        bias(normals(of.filters, random, 1000)),
        multiplier(normals(of.filters, random, 0.002)),
        sums(outputs(of)),
        input_gradient(inputs(of)),
        weight_gradient(weights(of)) {
    for (float& value : gradient) value = widen(narrowed<Bfloat16>({value}).front());
    for (const std::uint8_t code : codes) input.push_back(static_cast<float>(code - zero_point));
    for (std::int64_t k = 0; k < of.filters; ++k)
      scales.push_back(of.is_depthwise() ? 1 : 0.5F + 0.25F * (k % 3));
    const std::size_t filter_size = filters.size() / of.filters;
    real_filters.assign(filters.begin(), filters.end());
    for_each_product(shape, [&](auto output, auto in, auto weight) {
      sums[output] += input[in] * filters[weight];
      const float scale = scales[weight / filter_size];
      input_gradient[in] += gradient[output] * filters[weight] * scale;
      weight_gradient[weight] += gradient[output] * input[in] * 0.5;
    });
  }

  [[nodiscard]] ScaledInput<std::uint8_t> coded() const { return {codes, zero_point, 0.5F}; }

  template <class Convolve>
  void expect_codes(Convolve convolve) const {
    const CodeRange range{-100, 155, 100};
    std::vector<std::uint8_t> out(sums.size());
    std::vector<std::int8_t> traces(sums.size());
    convolve(Requantization{bias, multiplier, range}, CodeOutput{out, traces});
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const std::size_t k = i % bias.size();
      const Encoded expected =
          encode((static_cast<float>(sums[i]) + bias[k]) * multiplier[k], range);
      ASSERT_EQ(std::pair(out[i], traces[i]), std::pair(expected.code, expected.trace)) << i;
    }
  }

  template <class Convolve>
  void expect_sums(Convolve convolve) const {
    std::vector<float> out = poisoned<float>(sums.size());
    convolve([&](std::int64_t first, std::span<float> values) {
      std::ranges::copy(values, out.begin() + first * shape.filters);
    });
    EXPECT_LT(error_of(out, sums), kFloatError);
  }

  ConvShape shape;
  int zero_point;
  std::vector<std::uint8_t> codes;
  std::vector<std::int8_t> filters;
  std::vector<float> gradient, bias, multiplier, input, real_filters, scales;
  Doubles sums, input_gradient, weight_gradient;
};

template <class Test>
void on_dense_layers(bool supported, Test test) {
  if constexpr (kHasDenseConv) {
    if (!supported) GTEST_SKIP() << "this CPU lacks the instructions";
    for (int seed = 0; seed < 60; ++seed) {
      SCOPED_TRACE(seed);
      Random random{Key(seed)};
      const std::int64_t channels = 1 + random.below(seed % 3 == 0 ? 6 : 70);
      test(Layer({1 + random.below(6), channels, 1 + random.below(70), 1, any_sweep(random),
                  any_sweep(random)},
                 random));
    }
    // These take several chunks, of rows and of images.
    Random random{Key(0)};
    const Sweep wide{75, 75, 3, 1, 1, 1, 1};
    const Sweep halving{30, 15, 1, 2};
    test(Layer({3, 40, 5, 1, wide, wide}, random));
    test(Layer({9, 160, 20, 1, halving, halving}, random));
  } else {
    GTEST_SKIP() << "these kernels are for x86";
  }
}

TEST(DenseConv, GivesTheCodesAndValuesOfTheDefinition) {
  on_dense_layers(this_cpu().vnni, [](const auto& layer) {
    const ConvShape& shape = layer.shape;
    layer.expect_codes([&](const Requantization& how, CodeOutput out) {
      dense_conv(shape, layer.codes, layer.zero_point,
                 forward_panels<std::int8_t>(shape, layer.filters), how, out);
    });
    layer.expect_sums([&](const Sink& sink) {
      dense_conv(shape, layer.codes, layer.zero_point,
                 forward_panels<std::int8_t>(shape, layer.filters), sink);
    });
    const auto convolve = [&]<class Real>(Real /*type*/, const Sink& sink) {
      dense_conv<Real>(shape, narrowed<Real>(layer.input),
                       forward_panels<Real>(shape, narrowed<Real>(layer.real_filters)), sink);
    };
    layer.expect_sums(std::bind_front(convolve, float{}));
    if (this_cpu().bfloat16) layer.expect_sums(std::bind_front(convolve, Bfloat16{}));
  });
}

TEST(DenseConv, GivesTheGradientsOfTheDefinitionInBfloat16) {
  on_dense_layers(this_cpu().bfloat16, [](const auto& layer) {
    const auto gradient = narrowed<Bfloat16>(layer.gradient);
    auto for_input = poisoned<Bfloat16>(layer.input.size());
    dense_input_gradient(layer.shape, gradient,
                         backward_panels(layer.shape, layer.filters, layer.scales), for_input);
    EXPECT_LT(error_of(for_input, layer.input_gradient), kBfloat16Error);
    auto for_weights = poisoned<float>(layer.filters.size());
    dense_weight_gradient(layer.shape, layer.coded(), gradient, for_weights);
    EXPECT_LT(error_of(for_weights, layer.weight_gradient), kFloatError);
    const auto input = narrowed<Bfloat16>(layer.input);
    dense_weight_gradient<Bfloat16>(layer.shape, {input, 0, 0.5F}, gradient, for_weights);
    EXPECT_LT(error_of(for_weights, layer.weight_gradient), kFloatError);
  });
}

TEST(DenseConv, Int8GradientsAreNoisyButTheirMeanIsRight) {
  on_dense_layers(this_cpu().vnni, [](const auto& layer) {
    constexpr int kDraws = 64;
    const auto gradient = narrowed<Bfloat16>(layer.gradient);
    const Panels panels = backward_panels(layer.shape, layer.filters);
    auto for_input = poisoned<Bfloat16>(layer.input.size());
    auto for_weights = poisoned<float>(layer.filters.size());
    std::vector<float> input_mean(for_input.size());
    std::vector<float> weight_mean(for_weights.size());
    for (int draw = 0; draw < kDraws; ++draw) {
      const NoisyGradient noisy(layer.shape, gradient, Key(draw));
      dense_input_gradient(layer.shape, noisy, panels, layer.scales, for_input);
      dense_weight_gradient(layer.shape, layer.coded(), noisy, for_weights);
      for (std::size_t i = 0; i < for_input.size(); ++i)
        input_mean[i] += widen(for_input[i]) / kDraws;
      for (std::size_t i = 0; i < for_weights.size(); ++i)
        weight_mean[i] += for_weights[i] / kDraws;
    }
    const double input_error = error_of(for_input, layer.input_gradient);
    const double weight_error = error_of(for_weights, layer.weight_gradient);
    EXPECT_LT(std::max(input_error, weight_error), 0.03);
    // Noise without a bias shrinks to an eighth.
    EXPECT_LT(error_of(input_mean, layer.input_gradient), input_error / 4);
    EXPECT_LT(error_of(weight_mean, layer.weight_gradient), weight_error / 4);
  });
}

template <class Real>
void expect_depthwise(Layer layer, const std::vector<float>& taps, double most) {
  const std::int64_t channels = layer.shape.channels;
  const auto rows_of = [&](std::vector<Real>& values) {
    return Rows{values.data(), sizeof(Real) == 2 ? Rows::Format::bfloat16 : Rows::Format::float32,
                channels, channels};
  };
  Rows codes{layer.codes.data(), Rows::Format::bytes, channels, channels,
             static_cast<float>(layer.zero_point)};
  auto input = narrowed<Real>(layer.input);
  for (const Rows& rows : {codes, rows_of(input)})
    layer.expect_sums([&](const Sink& sink) { depthwise_conv(layer.shape, rows, taps, sink); });
  auto gradient = narrowed<Real>(layer.gradient);
  auto for_input = poisoned<Real>(layer.input.size());
  depthwise_input_gradient(layer.shape, rows_of(gradient), taps, rows_of(for_input));
  EXPECT_LT(error_of(for_input, layer.input_gradient), most);
  auto for_weights = poisoned<float>(layer.filters.size());
  codes.scale = 0.5F;
  depthwise_weight_gradient(layer.shape, codes, rows_of(gradient), for_weights);
  EXPECT_LT(error_of(for_weights, layer.weight_gradient), kFloatError);
}

TEST(Depthwise, GivesTheResultsAndGradientsOfTheDefinition) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random{Key(seed)};
    const std::int64_t channels = 1 + seed;
    // Every other one has a window that the kernels are tuned for.
    const auto sweep = [&] {
      return seed % 2 == 0 ? any_sweep(random)
                           : random_sweep(random, 3 + seed / 2 % 3 * 2, 1 + seed / 6 % 2, 1);
    };
    const Layer layer({1 + seed % 3, channels, channels, channels, sweep(), sweep()}, random);
    std::vector<float> taps(layer.filters.size());
    for (std::int64_t i = 0; i < std::ssize(taps); ++i)
      taps[i] = layer.filters[i % channels * layer.shape.taps() + i / channels];
    on_every_target([&] {
      expect_depthwise<float>(layer, taps, kFloatError);
      expect_depthwise<Bfloat16>(layer, taps, kBfloat16Error);
    });
  }
}

}  // namespace
}  // namespace bitflock::kernels
