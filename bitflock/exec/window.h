#pragma once

#include "bitflock/graph/graph.h"
#include "bitflock/kernels/conv_shape.h"

namespace bitflock {

/// The geometry of a Conv node for an input and weights of these sizes.
kernels::ConvShape conv_shape(const Node& node, at::IntArrayRef input, at::IntArrayRef weights);
/// The part of that which the weights decide, to pack them by.
kernels::ConvShape filter_shape(const Node& node, at::IntArrayRef weights);
/// The geometry of a MaxPool or AveragePool node.
kernels::ConvShape pool_shape(const Node& node, at::IntArrayRef input);

/// The same window as LibTorch takes it, which pads both ends of an axis alike.
struct TorchWindow {
  /// With `pad_first`, all padding is explicit even where LibTorch could do it.
  explicit TorchWindow(const kernels::ConvShape& shape, bool pad_first = false);

  /// The input with the padding that `padding` cannot express.
  [[nodiscard]] at::Tensor padded(const at::Tensor& input, const at::Scalar& fill) const;
  /// The part of a padded tensor that belongs to the input.
  [[nodiscard]] at::Tensor unpadded(const at::Tensor& tensor) const;

  Ints kernel;
  Ints stride;
  Ints dilation;
  Ints padding;
  Ints explicit_pads;  // left, right, top, bottom; empty if there are none
};

}  // namespace bitflock
