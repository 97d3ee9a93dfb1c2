#pragma once

// The backward pass of a convolution in float, straight from its input's 8-bit codes.

#include <span>

#include "bitflock/kernels/conv_shape.h"

namespace bitflock::kernels {

struct FloatBackward {
  std::span<const std::uint8_t> codes;  // the input is (codes - zero_point) * scale
  float zero_point;
  float scale;
  std::span<const float> weights;
  std::span<const float> output_gradient;
  std::span<float> input_gradient;   // empty if not wanted
  std::span<float> weight_gradient;  // empty if not wanted
  std::span<const float> input;      // in place of the codes, for Winograd's alone
};

/// Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
void winograd_backward(const ConvShape& shape, const FloatBackward& data);
bool suits_winograd(const ConvShape& shape);

/// For a convolution with one group. The input's gradient takes a multiple of 16 channels.
void direct_backward(const ConvShape& shape, const FloatBackward& data);
/// Whether that applies, and is likely to be faster than oneDNN.
bool suits_direct_backward(const ConvShape& shape, bool for_input);

}  // namespace bitflock::kernels
