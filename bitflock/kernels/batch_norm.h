#pragma once

// Batch normalization by a slice's statistics, with the activation after it. Values are
// [pixels][channels], and Real is Bfloat16 or float.

#include <vector>

#include "bitflock/kernels/quantize.h"

namespace bitflock::kernels {

/// Relu, LeakyRelu, Clip, or by default nothing: flat above the ceiling, and sloped below the
/// corner.
struct Rectifier {
  float corner = 0;
  float slope = 1;
  float ceiling = INFINITY;
};

/// y = rectifier((x - mean) / sqrt(variance + epsilon) * gain + offset)
struct Normalization {
  std::vector<float> gain;
  std::vector<float> offset;
  float epsilon;
  Rectifier rectifier;
  std::vector<float> mean;
  std::vector<float> variance;  // of the values themselves, so a biased estimate
};

/// Also fills the mean and the variance.
template <class Real>
void batch_norm(std::span<const Real> input, Normalization& how, std::span<Real> output);

template <class Real>
void batch_norm_backward(std::span<const Real> input, const Normalization& how,
                         std::span<const Real> output_gradient, std::span<Real> gradient,
                         std::span<float> gain_gradient, std::span<float> offset_gradient);

}  // namespace bitflock::kernels
