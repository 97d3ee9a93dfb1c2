#pragma once

#include "bitflock/exec/step.h"
#include "bitflock/kernels/dense_conv.h"

namespace bitflock {

/// A depthwise layer's weights as its kernels take them.
at::Tensor depthwise_taps(const at::Tensor& weights);

/// The backward pass of one convolution, with its weights packed for one step.
class ConvBackward {
 public:
  /// `scales` has one for each filter, if the weights are quantized. Else `suits_float_conv` must
  /// hold. Of `shape`, only what the
  /// weights decide is read.
  ConvBackward(const kernels::ConvShape& shape, const Value& weights, at::Tensor scales,
               const Runtime& runtime);

  struct Call {
    kernels::ConvShape shape;
    Value input;  // its codes, or else its tensor in the runtime's precision
    at::Tensor gradient;
    Key key;
    bool of_input;
    bool of_weights;
  };
  /// The gradients of the input and of the weights.
  [[nodiscard]] Tensors operator()(const Call& call) const;

 private:
  enum class Method : std::uint8_t { depthwise, dense_bfloat16, dense_int8, libtorch, float32 };

  static Method method_for(const kernels::ConvShape& shape, bool quantized, const Runtime& runtime);
  [[nodiscard]] Tensors depthwise(const Call& call) const;
  [[nodiscard]] Tensors dense(const Call& call) const;
  [[nodiscard]] Tensors pointwise(const Call& call) const;
  [[nodiscard]] Tensors in_float(const Call& call) const;
  [[nodiscard]] Tensors by_libtorch(const Call& call) const;
  [[nodiscard]] Tensors room_for(const Call& call, at::ScalarType input_type) const;

  Method method_;
  Ints weight_sizes_;
  at::Tensor scales_;
  at::Tensor weights_;  // as the method takes them, or else
  kernels::Panels panels_;
};

}  // namespace bitflock
