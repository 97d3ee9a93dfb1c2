#pragma once

#include "bitflock/exec/fused/ending.h"
#include "bitflock/exec/fused/layout.h"
#include "bitflock/kernels/quantize.h"

namespace bitflock {

/// The gradient in front of an ending. It need not be dense.
struct Passed {
  at::Tensor gradient;
  at::Tensor channel_sums;  // if they were asked for
};
using StepBackward = std::function<Tensors(const Passed&, Wanted)>;

/// What the backward pass keeps of an ending.
struct Trail {
  struct Tables {
    kernels::ByteTable traces;
    kernels::ByteTable slopes;
  };

  Layout layout;
  at::Tensor traces;  // of a quantizer
  kernels::ClipSlopes at_clips{};
  at::Tensor slopes;  // of an activation function, as reals or bytes
  float slope_zero = 0;
  float slope_unit = 1;
  /// If set, `traces` and `slopes` are the codes to look them up by.
  std::shared_ptr<const Tables> tables;

  /// Also gives the gradient of the quantizer's scale.
  [[nodiscard]] std::pair<Passed, float> pass(const at::Tensor& gradient, bool sum_channels) const;
};

/// Takes a step's results through its ending as they come, and makes a differentiable Value of
/// them.
class Finisher {
 public:
  /// `inputs` are the step's differentiable inputs, apart from the output's `scale`. `type` is that
  /// of a real result.
  Finisher(const Ending& ending, const at::Tensor& scale, const Layout& layout, Tensors inputs,
           at::ScalarType type = at::kFloat);

  /// By channel, for all that is taken from now on: (value + term) * factor. `factors` may be
  /// undefined.
  void begin_with(const at::Tensor& terms, const at::Tensor& factors = {});
  /// Whole rows, which it changes.
  void take(std::int64_t first_row, std::span<float> values);
  [[nodiscard]] kernels::Sink sink() { return std::bind_front(&Finisher::take, this); }

  // For a kernel that encodes by itself.
  [[nodiscard]] float scale() const { return scale_; }
  [[nodiscard]] kernels::CodeRange range() const { return range_; }
  [[nodiscard]] kernels::CodeOutput output(std::int64_t first_row = 0) const;

  /// `backward` gives the gradients of `inputs`.
  [[nodiscard]] Value finish(StepBackward backward, bool sum_channels = false) const;

 private:
  kernels::Activation activation_;
  Tensors inputs_;
  Trail trail_;
  float scale_ = 1;
  kernels::CodeRange range_{};
  at::ScalarType gradient_type_;
  at::Tensor result_;
  std::optional<HeldRows> reals_;
  std::optional<HeldRows> slopes_;
  std::optional<Block> slope_block_;
  std::optional<Block> terms_;
  std::optional<Block> factors_;
};

/// The ending alone, on a whole tensor of any kind.
Value finished(const Ending& ending, const Value& input, const at::Tensor& scale);

/// See Value::tensor. Its type is the one that its gradient will have.
at::Tensor carrier(at::IntArrayRef sizes, at::ScalarType gradient_type);

/// bfloat16 if the value is, else float32.
at::ScalarType real_type_of(const Value& value);

}  // namespace bitflock
