#pragma once

// Convolutions with one group, for x86 CPUs with AVX-512 VNNI. Those on Bfloat16 also need its
// instructions. They exist only where `kHasDenseConv` is true.

#include <vector>

#include "bitflock/base/random.h"
#include "bitflock/kernels/buffer.h"
#include "bitflock/kernels/conv_shape.h"
#include "bitflock/kernels/quantize.h"
#include "bitflock/kernels/rows.h"

namespace bitflock::kernels {

#ifdef __x86_64__
inline constexpr bool kHasDenseConv = true;
#else
inline constexpr bool kHasDenseConv = false;
#endif

/// Weights as [vectors][runs][words][16]. A vector holds 16 results' weights, a run those of one
/// tap or row of taps, and a word what one lane multiplies at once. The image's size plays no part.
struct Panels {
  std::int64_t vectors = 0;
  std::int64_t runs = 0;
  std::int64_t words = 0;
  std::int64_t taps_per_run = 1;
  Buffer<std::byte> values;
  Buffer<std::int32_t> sums;  // [vectors][runs][16], of int8 weights

  /// One line more than a vector needs, so that vectors do not compete for the same cache sets.
  [[nodiscard]] std::int64_t vector_bytes() const { return (runs * words + 1) * kCacheLine; }
};

/// Weights are std::int8_t, Bfloat16 or float.
template <class Weight>
Panels forward_panels(const ConvShape& shape, std::span<const Weight> weights);

/// Encodes (convolution of (codes - zero_point) + bias) * multiplier, exactly as `requantize` does.
void dense_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                const Panels& weights, const Requantization& how, CodeOutput out);
/// The bare sums, as `integer_conv` gives them.
void dense_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                const Panels& weights, const Sink& sink);
/// Real is Bfloat16 or float.
template <class Real>
void dense_conv(const ConvShape& shape, std::span<const Real> input, const Panels& weights,
                const Sink& sink);

// The backward pass in bfloat16, with sums in float.

Panels backward_panels(const ConvShape& shape, std::span<const Bfloat16> weights);
/// The weights are `codes` times each filter's scale.
Panels backward_panels(const ConvShape& shape, std::span<const std::int8_t> codes,
                       std::span<const float> scales);

void dense_input_gradient(const ConvShape& shape, std::span<const Bfloat16> output_gradient,
                          const Panels& weights, std::span<Bfloat16> gradient);
/// Stored is std::uint8_t or Bfloat16.
template <class Stored>
void dense_weight_gradient(const ConvShape& shape, const ScaledInput<Stored>& input,
                           std::span<const Bfloat16> output_gradient, std::span<float> gradient);

// The backward pass in int8.

/// An output's gradient, ready to be rounded to int8 at random, which leaves its mean as it is.
struct NoisyGradient {
  NoisyGradient(const ConvShape& shape, std::span<const Bfloat16> gradient, Key images_key);

  std::span<const Bfloat16> values;
  Key key;
  std::vector<float> largest;  // [images][filters], without sign
};

Panels backward_panels(const ConvShape& shape, std::span<const std::int8_t> codes);

/// Each image's gradient gets one scale, after that of each filter's weights is taken into it.
void dense_input_gradient(const ConvShape& shape, const NoisyGradient& output_gradient,
                          const Panels& codes, std::span<const float> scales,
                          std::span<Bfloat16> gradient);
/// Each filter's gradient gets one scale.
void dense_weight_gradient(const ConvShape& shape, const ScaledInput<std::uint8_t>& input,
                           const NoisyGradient& output_gradient, std::span<float> gradient);

}  // namespace bitflock::kernels
