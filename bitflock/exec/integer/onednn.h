#pragma once

// LibTorch's private int8 convolution. It is exact only with VNNI: see `fastest_conv_engine`.

#include "bitflock/graph/graph.h"
#include "bitflock/kernels/conv_shape.h"

namespace bitflock {

class OneDnnFilters {
 public:
  /// Packs int8 weights for inputs of `shape`. Other inputs work too, more slowly.
  OneDnnFilters(const kernels::ConvShape& shape, const at::Tensor& weights, int zero_point);

  /// The convolution of (codes - zero_point), as floats in channels-last order.
  [[nodiscard]] at::Tensor sums(const kernels::ConvShape& shape, const at::Tensor& codes) const;

 private:
  int zero_point_;
  at::Tensor unit_scales_;
  at::Tensor zero_points_;
  at::Tensor offsets_;  // what the input's zero point adds to each filter's sums, negated
  at::Tensor packed_;
};

}  // namespace bitflock
