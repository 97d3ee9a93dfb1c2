// The kernels of float layers against their definitions in double.

#include <cmath>
#include <numbers>
#include <numeric>

#include "bitflock/kernels/batch_norm.h"
#include "bitflock/kernels/gdn.h"
#include "bitflock/kernels/winograd_conv.h"
#include "tests/kernels/convolutions.h"

namespace bitflock::kernels {
namespace {

using Exact = std::vector<double>;
using Function = std::function<Exact(const Exact&)>;

Exact exact(std::span<const float> values) { return {values.begin(), values.end()}; }

void expect_close(std::span<const float> actual, const Exact& expected, double within = 1e-4) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i)
    ASSERT_NEAR(actual[i], expected[i], within * (1 + std::abs(expected[i]))) << i;
}

// By central differences.
Exact input_gradient(const Function& function, const Exact& input, std::span<const float> above) {
  constexpr double kStep = 1e-6;
  Exact gradient;
  for (std::size_t i = 0; i < input.size(); ++i) {
    const auto loss_at = [&](double shift) {
      Exact moved = input;
      moved[i] += shift;
      return std::inner_product(above.begin(), above.end(), function(moved).begin(), 0.0);
    };
    gradient.push_back((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep));
  }
  return gradient;
}

// Standardizes groups of `length` values that lie `step` apart; the groups start `apart`.
Exact standardized(Exact values, std::size_t length, std::size_t step, std::size_t apart) {
  for (std::size_t first = 0; first < values.size() / length * apart; first += apart) {
    double mean = 0;
    double power = 0;
    for (std::size_t i = 0; i < length; ++i) {
      mean += values[first + i * step] / static_cast<double>(length);
      power += std::pow(values[first + i * step], 2) / static_cast<double>(length);
    }
    for (std::size_t i = 0; i < length; ++i)
      values[first + i * step] = (values[first + i * step] - mean) / std::sqrt(power - mean * mean);
  }
  return values;
}

TEST(Activations, GiveTheirValuesAndSlopes) {
  using Kind = Activation::Kind;
  const std::vector<std::pair<Activation, double (*)(double)>> cases = {
      {{Kind::clip, 0, 6}, [](double x) { return std::clamp(x, 0.0, 6.0); }},
      {{Kind::leaky_relu, 0.125}, [](double x) { return std::max(x, x / 8); }},
      {{Kind::hard_sigmoid, 0.25}, [](double x) { return std::clamp(x / 4 + 0.5, 0.0, 1.0); }},
      {{Kind::sigmoid}, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {{Kind::swish, 1}, [](double x) { return x / (1 + std::exp(-x)); }},
      {{Kind::hard_swish}, [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }},
      {{Kind::gelu}, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
      {{Kind::mish}, [](double x) { return x * std::tanh(std::log1p(std::exp(x))); }}};
  Random random(Key(1));
  const std::vector<float> input = normals(75, random, 4);
  for (const auto& [activation, definition] : cases) {
    const Function function = [own = definition](Exact values) {
      std::ranges::transform(values, values.begin(), own);
      return values;
    };
    const Exact slopes = input_gradient(function, exact(input), std::vector(input.size(), 1.0F));
    on_every_target([&, how = activation] {
      std::vector<float> values = input;
      std::vector<float> found(input.size());
      activate(how, values, found.data());
      expect_close(values, function(exact(input)));
      expect_close(found, slopes);
    });
  }
}

TEST(RowKernels, SoftmaxAndLayerNormGiveTheirValuesAndGradients) {
  constexpr std::size_t kRowLength = 21;
  constexpr std::size_t kValues = 3 * kRowLength;
  const Function softmax = [](Exact values) {
    for (double& value : values) value = std::exp(value / 2);
    for (std::size_t first = 0; first < kValues; first += kRowLength) {
      const auto row = std::span(values).subspan(first, kRowLength);
      const double total = std::accumulate(row.begin(), row.end(), 0.0);
      for (double& value : row) value /= total;
    }
    return values;
  };
  const Function norm = [](const Exact& x) { return standardized(x, kRowLength, 1, kRowLength); };
  Random random(Key(2));
  const std::vector<float> input = normals(kValues + kBlockMargin, random, 3);
  const std::vector<float> above = normals(kValues + kBlockMargin, random);
  const auto block = [](auto& values) { return std::span(values).first(kValues); };
  on_every_target([&] {
    std::vector<float> values = input;
    std::vector<float> gradient = above;
    softmax_rows(block(values), kRowLength, 0.5);
    softmax_rows_backward(block(gradient), values.data(), kRowLength, 0.5);
    expect_close(block(values), softmax(exact(block(input))));
    expect_close(block(gradient), input_gradient(softmax, exact(block(input)), block(above)));

    values = input;
    gradient = above;
    std::vector<float> factors(kValues / kRowLength);
    normalize_rows(block(values), kRowLength, 0, factors.data());
    normalize_rows_backward(block(gradient), values.data(), kRowLength, factors.data());
    expect_close(block(values), norm(exact(block(input))));
    expect_close(block(gradient), input_gradient(norm, exact(block(input)), block(above)));
  });
}

constexpr std::size_t kFloatChannels = 19;
constexpr std::size_t kFloatPixels = 7;

TEST(BatchNormKernel, GivesItsValuesAndGradient) {
  Random random(Key(3));
  const std::vector<float> input = normals(kFloatPixels * kFloatChannels, random);
  const std::vector<float> above = normals(input.size(), random);
  Normalization how{normals(kFloatChannels, random), normals(kFloatChannels, random), 0, {}};
  const Function function = [&](const Exact& x) {
    Exact y = standardized(x, kFloatPixels, kFloatChannels, 1);
    for (std::size_t i = 0; i < y.size(); ++i)
      y[i] = y[i] * how.gain[i % kFloatChannels] + how.offset[i % kFloatChannels];
    return y;
  };
  on_every_target([&] {
    std::vector<float> output(input.size());
    std::vector<float> of_gain(kFloatChannels);
    std::vector<float> of_offset(kFloatChannels);
    batch_norm<float>(input, how, output);
    expect_close(output, function(exact(input)));
    batch_norm_backward<float>(input, how, above, output, of_gain, of_offset);
    expect_close(output, input_gradient(function, exact(input), above));
  });
}

TEST(GdnKernel, GivesItsValuesAndGradient) {
  Random random(Key(4));
  const std::vector<float> input = normals(kFloatPixels * kFloatChannels, random);
  const std::vector<float> above = normals(input.size(), random);
  const std::vector<float> beta(kFloatChannels, 0.5F);
  std::vector<float> gamma = normals(kFloatChannels * kFloatChannels, random, 0.1);
  std::vector<float> transposed(gamma.size());
  for (std::size_t i = 0; i < gamma.size(); ++i)
    transposed[i % kFloatChannels * kFloatChannels + i / kFloatChannels] = gamma[i] *= gamma[i];
  const Function function = [&](const Exact& x) {
    Exact y = x;
    for (std::size_t i = 0; i < y.size(); ++i) {
      const std::size_t own = i % kFloatChannels;
      double norm = beta[own];
      for (std::size_t c = 0; c < kFloatChannels; ++c)
        norm += gamma[own * kFloatChannels + c] * std::pow(x[i - own + c], 2);
      y[i] /= std::sqrt(norm);
    }
    return y;
  };
  on_every_target([&] {
    const Gdn layer{beta, gamma, transposed, false};
    std::vector<float> output(input.size());
    std::vector<float> factors(input.size());
    std::vector<float> of_gamma(gamma.size());
    std::vector<float> of_beta(beta.size());
    gdn<float>(layer, input, output, factors);
    expect_close(output, function(exact(input)));
    gdn_backward<float>(layer, {input, factors, above, output, of_gamma, of_beta});
    expect_close(output, input_gradient(function, exact(input), above));
  });
}

TEST(MatrixProduct, IsTheDefinitionOnRandomShapes) {
  Random random(Key(5));
  for (int trial = 0; trial < 20; ++trial) {
    const std::int64_t rows = 1 + random.below(30);
    const std::int64_t depth = 1 + random.below(70);
    const std::int64_t columns = 1 + random.below(90);
    const std::vector<float> left = normals(rows * depth, random);
    const std::vector<float> right = normals(columns * depth, random);
    Exact expected(rows * columns);
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      const auto row = std::span(left).subspan(i / columns * depth, depth);
      expected[i] = std::inner_product(row.begin(), row.end(), &right[i % columns * depth], 0.0);
    }
    on_every_target([&] {
      std::vector<float> product(expected.size(), NAN);
      matrix_product({left.data(), rows, depth, depth},
                     Strided{right.data(), columns, depth, depth}.transposed(), product);
      expect_close(product, expected);
    });
  }
}

TEST(WinogradConv, IsTheDefinitionOnRandomShapes) {
  Random random(Key(6));
  for (int trial = 0; trial < 4; ++trial) {
    const ConvShape shape{
        2, 16, 32, 1, random_sweep(random, 3, 1, 1), random_sweep(random, 3, 1, 1)};
    std::vector<float> input = normals(inputs(shape), random);
    const std::vector<float> filters = normals(weights(shape), random, 0.1);
    Exact expected(outputs(shape));
    for_each_product(shape, [&](auto output, auto in, auto weight) {
      expected[output] += double{input[in]} * filters[weight];
    });
    on_every_target([&] {
      std::vector<float> output(expected.size(), NAN);
      winograd_conv(shape, {input.data(), Rows::Format::float32, shape.channels, shape.channels},
                    winograd_filters(shape, filters),
                    [&](std::int64_t row, std::span<float> values) {
                      std::ranges::copy(values, &output[row * shape.filters]);
                    });
      expect_close(output, expected);
    });
  }
}

}  // namespace
}  // namespace bitflock::kernels
