#include "bitflock/codec/distributions.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

namespace bitflock {
namespace {

double portable_tanh(double x) { return 2 * logistic(2 * x) - 1; }

// log(1 + u) = 2 atanh(u / (2 + u)), whose series is short for u <= 1.
double softplus(double x) {
  const double u = portable_exp(-std::abs(x));
  const double ratio = u / (2 + u);
  double sum = 0;
  for (int odd = 31; odd > 0; odd -= 2) sum = sum * ratio * ratio + 1.0 / odd;
  return std::max(x, 0.0) + 2 * ratio * sum;
}

}  // namespace

double portable_exp(double x) {
  x = std::clamp(x, -700.0, 700.0);
  const double twos = std::floor(x / std::numbers::ln2 + 0.5);
  const double rest = x - twos * std::numbers::ln2;
  double sum = 1;
  for (int n = 12; n > 0; --n) sum = 1 + sum * rest * (1.0 / n);
  return std::ldexp(sum, static_cast<int>(twos));
}

double logistic(double x) { return 1 / (1 + portable_exp(-x)); }

double normal_below(double x) {
  const double distance = std::abs(x) / std::numbers::sqrt2;
  const double t = 1 / (1 + distance / 2);
  double sum = 0;
  for (const double coefficient : kErfcPolynomial | std::views::reverse)
    sum = sum * t + coefficient;
  const double tail = t * portable_exp(sum - distance * distance) / 2;
  return x < 0 ? tail : 1 - tail;
}

std::vector<BottleneckChannel> BottleneckChannel::all_of(const Graph& graph) {
  const std::int64_t count = codec_weights(graph, kQuantiles, 3).size(0);
  std::vector<BottleneckChannel> channels(count);
  for (int index = 0; index < kBottleneckLayers; ++index) {
    const bool last = index + 1 == kBottleneckLayers;
    const std::int64_t rows = last ? 1 : std::int64_t{kWidth};
    const auto read = [&](const char* kind, std::int64_t columns, auto take) {
      const std::string name = fmt::format("entropy_bottleneck.{}.{}", kind, index);
      const at::Tensor& values = codec_weights(graph, name, 3);
      if (values.sizes() != Ints{count, rows, columns})
        throw InputError("the codec's weights '{}' have the wrong shape", name);
      const auto at = values.accessor<float, 3>();
      for (std::int64_t i = 0; i < count * rows * columns; ++i) {
        const std::int64_t channel = i / columns / rows;
        const std::int64_t row = i / columns % rows;
        take(channels[channel].layers_[index], row, i % columns, at[channel][row][i % columns]);
      }
    };
    read("matrices", index == 0 ? 1 : std::int64_t{kWidth},
         [](Layer& layer, auto row, auto column, double value) {
           layer.matrix[row][column] = softplus(value);
         });
    read("biases", 1, [](Layer& layer, auto row, auto, double value) { layer.bias[row] = value; });
    if (last) break;
    read("factors", 1, [](Layer& layer, auto row, auto, double value) {
      layer.factor[row] = portable_tanh(value);
    });
  }
  return channels;
}

double BottleneckChannel::logit(double x) const {
  std::array<double, kWidth> values = {x};
  for (const Layer& layer : layers_) {
    std::array<double, kWidth> next = layer.bias;
    for (std::size_t row = 0; row < kWidth; ++row) {
      for (std::size_t column = 0; column < kWidth; ++column)
        next[row] += layer.matrix[row][column] * values[column];
      if (layer.factor[row] != 0) next[row] += layer.factor[row] * portable_tanh(next[row]);
    }
    values = next;
  }
  return values[0];
}

double BottleneckChannel::quantile(double wanted) const {
  double middle = 0;
  for (int bit = 10; bit > -16; --bit) middle += std::ldexp(logit(middle) < wanted ? 1 : -1, bit);
  return middle;
}

Graph with_fitted_quantiles(Graph graph) {
  constexpr double kTailLogit = 21.416413017;  // of half of a mass of 1e-9
  std::vector<float> quantiles;
  for (const BottleneckChannel& channel : BottleneckChannel::all_of(graph)) {
    for (const double wanted : {-kTailLogit, 0.0, kTailLogit})
      quantiles.push_back(static_cast<float>(channel.quantile(wanted)));
  }
  graph.initializers[kQuantiles] = at::tensor(quantiles).view({-1, 1, 3});
  return graph;
}

}  // namespace bitflock
