#pragma once

#include "bitflock/graph/graph.h"
#include "bitflock/kernels/conv_shape.h"

namespace bitflock {

/// A window along each spatial axis, of which there may be any number.
using Sweeps = std::vector<kernels::Sweep>;
Sweeps sweeps_of(const Node& node, at::IntArrayRef sizes, at::IntArrayRef kernel);
/// The input, padded or cut to just what the windows cover.
at::Tensor padded_for(const Sweeps& sweeps, const at::Tensor& input, const at::Scalar& fill);
/// From that: [samples, channels, the output's axes..., taps].
at::Tensor windows_of(const Sweeps& sweeps, at::Tensor padded);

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
