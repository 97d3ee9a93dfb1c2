#pragma once

// Batch normalization by a slice's statistics, with the activation after it. Values are
// [pixels][channels], and Real is Bfloat16 or float.

#include <vector>

#include "bitflock/kernels/nonlinear.h"
#include "bitflock/kernels/quantize.h"

namespace bitflock::kernels {

/// y = activation((x - mean) / sqrt(variance + epsilon) * gain + offset)
struct Normalization {
  std::vector<float> gain;
  std::vector<float> offset;
  float epsilon;
  Activation activation;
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
