#pragma once

// Generalized divisive normalization: x / sqrt(beta + gamma x^2) over each pixel's channels, or x
// times that root for its inverse. Pixels go through in blocks that stay in the cache.

#include "bitflock/kernels/quantize.h"

namespace bitflock::kernels {

struct Gdn {
  std::span<const float> beta;
  std::span<const float> gamma;       // [outputs][inputs]
  std::span<const float> transposed;  // [inputs][outputs]
  bool inverse;
};

/// Real is float or Bfloat16. Unless `factors` is empty, it gets what each value was multiplied by.
template <class Real>
void gdn(const Gdn& layer, std::span<const Real> input, std::span<Real> output,
         std::span<Real> factors);

/// It adds to `of_gamma` and `of_beta`.
template <class Real>
struct GdnPass {
  std::span<const Real> input;
  std::span<const Real> factors;
  std::span<const Real> gradient;
  std::span<Real> of_input;
  std::span<float> of_gamma;
  std::span<float> of_beta;
};

template <class Real>
void gdn_backward(const Gdn& layer, const GdnPass<Real>& pass);

}  // namespace bitflock::kernels
