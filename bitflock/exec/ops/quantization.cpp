// The float simulation of quantization: the reference that the integer path is tested against.

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/autograd.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"

namespace bitflock {
namespace {

using Call = const OpCall&;

at::Tensor rounded_steps(const at::Tensor& steps, const QuantizerSpec& spec) {
  return steps.round().clamp(spec.low - spec.zero_point, spec.high - spec.zero_point);
}

// Where the straight-through estimator lets the gradient pass.
at::Tensor unclipped(const at::Tensor& steps, const QuantizerSpec& spec) {
  // The largest weight starts exactly at the end of its range, and must still be able to train.
  if (spec.low < 0) return (rounded_steps(steps, spec) - steps).abs() <= 0.5;
  return (steps > spec.low - spec.zero_point).logical_and(steps <= spec.high - spec.zero_point);
}

Tensors quantizer(Call call) {
  const QuantizerSpec spec = QuantizerSpec::of(call.node);
  const at::Tensor scale = along_axis(call[1], call[0], spec.axis);
  const at::Tensor steps = call[0].detach() / scale.detach();
  const auto backward = [=, sizes = scale.sizes().vec()](const at::Tensor& gradient, Wanted) {
    const at::Tensor inside = unclipped(steps, spec);
    const at::Tensor rounded = rounded_steps(steps, spec);
    const at::Tensor slope = at::where(inside, rounded - steps, rounded);
    return Tensors{gradient * inside, (gradient * slope).sum_to_size(sizes)};
  };
  return {with_backward(rounded_steps(steps, spec) * scale.detach(), {call[0], scale}, backward)};
}

Tensors bias_quantizer(Call call) {
  const at::Tensor step = call[1].detach() * call[2].detach();
  return {with_backward(bias_in_steps(call[0].detach(), step) * step, {call[0]}, pass_through)};
}

// The scale or zero point of a QuantizeLinear or DequantizeLinear node.
at::Tensor linear_parameter(Call call, std::size_t index) {
  TORCH_CHECK(call.node.integer("block_size", 0) == 0, "blocked quantization is not supported");
  const at::Tensor values = call[index].defined() ? call[index] : at::zeros_like(call[1]);
  return along_axis(values.to(call[1].options()), call[0], call.node.integer("axis", 1));
}

Tensors quantize_linear(Call call) {
  const at::ScalarType type = call[2].defined() ? call[2].scalar_type() : at::kByte;
  TORCH_CHECK(type == at::kByte || type == at::kChar, "only 8-bit codes are supported");
  const int low = type == at::kByte ? 0 : -128;
  const at::Tensor codes =
      (call[0] / linear_parameter(call, 1)).round() + linear_parameter(call, 2);
  return {codes.clamp(low, low + 255).to(type)};
}

Tensors dequantize_linear(Call call) {
  return {(call[0].to(call[1].options()) - linear_parameter(call, 2)) * linear_parameter(call, 1)};
}

}  // namespace

QuantizerSpec QuantizerSpec::of(const Node& node) {
  return {node.attribute<std::int64_t>("low"), node.attribute<std::int64_t>("high"),
          node.attribute<std::int64_t>("zero_point"), node.attribute<std::int64_t>("axis")};
}

Attributes QuantizerSpec::attributes() const {
  return {{"low", low}, {"high", high}, {"zero_point", zero_point}, {"axis", axis}};
}

at::Tensor along_axis(const at::Tensor& factors, const at::Tensor& tensor, std::int64_t axis) {
  if (factors.numel() == 1) return factors.reshape({});
  Ints sizes(tensor.dim(), 1);
  sizes[at::maybe_wrap_dim(axis, tensor.dim(), /*wrap_scalar=*/false)] = -1;
  return factors.reshape(sizes);
}

at::Tensor quantize_to_codes(const at::Tensor& values, const at::Tensor& scale,
                             const QuantizerSpec& spec) {
  const at::Tensor steps = values / along_axis(scale, values, spec.axis);
  return (rounded_steps(steps, spec) + spec.zero_point).to(spec.code_type());
}

at::Tensor bias_in_steps(const at::Tensor& bias, const at::Tensor& step) {
  return (bias / step).round().clamp(-0x1p30, 0x1p30);
}

std::vector<Operator> quantization_operators() {
  return {
      {"DequantizeLinear", 2, dequantize_linear},
      {"QuantizeLinear", 2, quantize_linear},
      {kBiasQuantizer, 3, bias_quantizer},
      {kQuantizer, 2, quantizer},
  };
}

}  // namespace bitflock
