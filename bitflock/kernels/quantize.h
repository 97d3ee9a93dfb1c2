#pragma once

// Element-wise passes between real activations and their 8-bit codes. Channels are innermost.

#include <span>

#include "bitflock/kernels/element.h"

namespace bitflock::kernels {

/// Where codes go. `traces` is empty when no backward pass will follow.
struct CodeOutput {
  std::span<std::uint8_t> codes;
  std::span<std::int8_t> traces;
};

/// From a layer's integer sums to steps of its output: (sum + bias) * multiplier, by channel.
struct Requantization {
  std::span<const float> bias;
  std::span<const float> multiplier;
  CodeRange range;
};

/// A layer's input, which means (values - zero_point) * scale.
template <class Stored>
struct ScaledInput {
  std::span<const Stored> values;
  int zero_point = 0;
  float scale = 1;
};

/// Encodes values / scale.
void quantize(std::span<const float> values, float scale, CodeRange range, CodeOutput out);

void requantize(std::span<const float> sums, const Requantization& how, CodeOutput out);

/// Encodes add_steps(left, right).
void add_codes(std::span<const std::uint8_t> left, std::span<const std::uint8_t> right,
               AddFactors factors, CodeRange range, CodeOutput out);

/// values = (codes - zero_point) * scale
void dequantize(std::span<const std::uint8_t> codes, float zero_point, float scale,
                std::span<float> values);
void dequantize(std::span<const std::uint8_t> codes, float zero_point, float scale,
                std::span<Bfloat16> values);

/// The straight-through estimator: copies `gradient` to `passed`, with zeros where the value was
/// clipped. Adds each channel's sum of `passed` to `channel_sums`, unless that is empty, and
/// returns the gradient of the scale.
float quantize_backward(std::span<const float> gradient, std::span<const std::int8_t> traces,
                        ClipSlopes slopes, std::span<float> passed, std::span<float> channel_sums);
float quantize_backward(std::span<const Bfloat16> gradient, std::span<const std::int8_t> traces,
                        ClipSlopes slopes, std::span<Bfloat16> passed,
                        std::span<float> channel_sums);

}  // namespace bitflock::kernels
