#pragma once

#include "bitflock/exec/quantizer.h"
#include "bitflock/exec/step.h"
#include "bitflock/kernels/quantize.h"

namespace bitflock {

/// The end of an integer step: an optional Relu or Clip, then a Quantizer.
struct Encoding {
  QuantizerSpec spec;
  Bounds bounds;
  at::ScalarType gradient_type = at::kFloat;

  [[nodiscard]] kernels::CodeLimits limits() const;
};

/// The gradient in front of an encoding.
struct Passed {
  at::Tensor gradient;
  at::Tensor channel_sums;  // if they were asked for
};

/// Holds the codes that a kernel writes, and makes a differentiable Value of them.
class Encoder {
 public:
  /// `inputs` are the step's differentiable inputs, apart from the output's `scale`.
  Encoder(const Encoding& encoding, const at::Tensor& scale, at::IntArrayRef sizes, Tensors inputs);

  [[nodiscard]] float scale() const { return scale_; }
  [[nodiscard]] kernels::CodeRange range() const { return range_; }
  [[nodiscard]] kernels::CodeOutput output() const;

  /// `backward` gives the gradients of `inputs`.
  [[nodiscard]] Value finish(std::function<Tensors(const Passed&, Wanted)> backward,
                             bool sum_channels = false) const;

 private:
  Tensors inputs_;
  float scale_;
  kernels::CodeRange range_{};
  kernels::ClipSlopes slopes_{};
  at::ScalarType gradient_type_;
  at::Tensor codes_;
  at::Tensor traces_;
};

/// See Value::tensor. Its type is the one that its gradient will have.
at::Tensor carrier(at::IntArrayRef sizes, at::ScalarType gradient_type);

}  // namespace bitflock
