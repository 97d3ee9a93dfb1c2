#pragma once

// Convolutions in which each channel has one filter of its own, for any CPU. They compute in float.
// `taps` holds the weights as [taps][channels], and Real is Bfloat16 or float.

#include "bitflock/kernels/conv_shape.h"
#include "bitflock/kernels/quantize.h"

namespace bitflock::kernels {

/// With more taps, a float could not hold every sum of 8-bit products.
inline bool suits_depthwise(const ConvShape& shape) {
  return shape.is_depthwise() && shape.taps() <= 512;
}

/// `taps` are whole numbers. The result is that of `integer_conv` and `requantize`.
void depthwise_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                    std::span<const float> taps, const Requantization& how, CodeOutput out);

template <class Real>
void depthwise_conv(const ConvShape& shape, std::span<const Real> input,
                    std::span<const float> taps, const Activation& how, std::span<Real> output);

template <class Real>
void depthwise_input_gradient(const ConvShape& shape, std::span<const Real> output_gradient,
                              std::span<const float> taps, std::span<Real> gradient);

/// Stored is std::uint8_t, or Real. The gradient is [channels][taps].
template <class Stored, class Real>
void depthwise_weight_gradient(const ConvShape& shape, const ScaledInput<Stored>& input,
                               std::span<const Real> output_gradient, std::span<float> gradient);

}  // namespace bitflock::kernels
