#pragma once

// Activation functions, by formula or by table. The backward pass computes their slopes anew from
// the input.

#include "bitflock/kernels/gpu/packs.h"
#include "bitflock/kernels/nonlinear.h"

namespace bitflock::kernels::gpu {

struct Sloped {
  float value;
  float slope;
};

BITFLOCK_ANYWHERE inline Sloped sigmoid_at(float x) {
  const float odds = std::exp(-std::abs(x));
  const float larger = 1 / (1 + odds);
  return {x < 0 ? odds * larger : larger, odds * larger * larger};
}

BITFLOCK_ANYWHERE inline Sloped clip_at(float x, float slope, float low, float high) {
  return {std::min(std::max(x, low), high), x > low && x < high ? slope : 0};
}

BITFLOCK_ANYWHERE inline Sloped gate_at(float x, Activation how) {
  using Kind = Activation::Kind;
  if (how.kind == Kind::hard_swish) return clip_at(x / 6 + 0.5F, 1.0F / 6, 0, 1);
  if (how.kind == Kind::gelu)
    return {std::erfc(x * -0.70710678F) / 2, std::exp(x * x / -2) * 0.39894228F};
  if (how.kind == Kind::mish) {
    const float gate = std::tanh(std::log1p(std::exp(x)));
    return {gate, (1 - gate * gate) * sigmoid_at(x).value};
  }
  const float bend = std::min(x * x, 1e4F) * how.second;
  const Sloped own = sigmoid_at(x * (how.first + bend));
  return {own.value, own.slope * (how.first + 3 * bend)};
}

BITFLOCK_ANYWHERE inline Sloped activation_at(float x, Activation how) {
  using Kind = Activation::Kind;
  if (how.kind == Kind::clip) return clip_at(x, 1, how.first, how.second);
  if (how.kind == Kind::leaky_relu) return x > 0 ? Sloped{x, 1} : Sloped{x * how.first, how.first};
  if (how.kind == Kind::hard_sigmoid) return clip_at(x * how.first + 0.5F, how.first, 0, 1);
  if (how.kind == Kind::sigmoid) return sigmoid_at(x);
  const Sloped gate = gate_at(x, how);
  return {x * gate.value, gate.value + x * gate.slope};
}

/// Of real values, or of steps.
struct FromFunction {
  Reals input;
  const float* input_scale;  // null for real values
  Activation activation;
  const float* table;  // if it is set, the 256 values and then their slopes
  int zero_point;

  [[nodiscard]] BITFLOCK_ANYWHERE Sloped at(float stored) const {
    if (table == nullptr)
      return activation_at(input_scale == nullptr ? stored : stored * *input_scale, activation);
    const int code = static_cast<int>(stored) + zero_point;
    return {table[code], table[256 + code]};
  }

  template <int N>
  BITFLOCK_ANYWHERE Pack<float, N> steps(std::int64_t index, std::int64_t /*channel*/, float scale,
                                         CodeRange& /*range*/) const {
    Pack<float, N> result = input.read<N>(index);
    for (float& value : result.at) value = at(value).value / scale;
    return result;
  }
};

/// Writes the function's values, or else its slopes times a gradient.
struct ApplyFunction {
  Grid grid;
  FromFunction function;
  Reals gradient;
  Reals results;

  template <int N>
  BITFLOCK_ANYWHERE void run(std::int64_t thread) const {
    const bool is_forward = gradient.data == nullptr;
    for (std::int64_t index = thread * N; index < grid.count; index += grid.stride()) {
      Pack<float, N> values = function.input.read<N>(index);
      const Pack<float, N> factors = is_forward ? values : gradient.read<N>(index);
      for (int i = 0; i < N; ++i) {
        const Sloped own = function.at(values.at[i]);
        values.at[i] = is_forward ? own.value : own.slope * factors.at[i];
      }
      results.write(index, values);
    }
  }
};

}  // namespace bitflock::kernels::gpu
