#pragma once

// Convolutions in which each channel has one filter of its own, for any CPU. They compute in float.
// `taps` holds the weights as [taps][channels].

#include "bitflock/kernels/conv_shape.h"
#include "bitflock/kernels/rows.h"

namespace bitflock::kernels {

/// With more taps, a float could not hold every sum of 8-bit products.
inline bool suits_depthwise(const ConvShape& shape) {
  return shape.is_depthwise() && shape.taps() <= 512;
}

void depthwise_conv(const ConvShape& shape, const Rows& input, std::span<const float> taps,
                    const Sink& sink);

void depthwise_input_gradient(const ConvShape& shape, const Rows& output_gradient,
                              std::span<const float> taps, const Rows& gradient);

/// The gradient is [channels][taps].
void depthwise_weight_gradient(const ConvShape& shape, const Rows& input,
                               const Rows& output_gradient, std::span<float> gradient);

}  // namespace bitflock::kernels
