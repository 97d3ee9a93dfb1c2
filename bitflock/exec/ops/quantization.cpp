// The float simulation of quantization: the reference that the integer path is tested against.

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/autograd.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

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
  const at::Tensor values =
      (call[index].defined() ? computable(call[index]) : at::zeros_like(call[1]))
          .to(call[1].options());
  const std::int64_t axis = call.node.integer("axis", 1);
  const std::int64_t block = call.node.integer("block_size", 0);
  return block > 0 ? values.repeat_interleave(block, axis).narrow(axis, 0, call[0].size(axis))
                   : along_axis(values, call[0], axis);
}

Tensors quantize_linear(Call call) {
  const at::ScalarType type = code_type_of(call.node, call[2]);
  const std::optional<QuantizerSpec> codes = QuantizerSpec::filling(type);
  TORCH_CHECK(codes, "only integer codes of 4, 8 and 16 bits are supported");
  const at::Tensor steps =
      (call[0] / linear_parameter(call, 1)).round() + linear_parameter(call, 2);
  return {converted(steps.clamp(codes->low, codes->high), type)};
}

Tensors dequantize_linear(Call call) {
  return {(computable(call[0]).to(call[1].options()) - linear_parameter(call, 2)) *
          linear_parameter(call, 1)};
}

}  // namespace

QuantizerSpec QuantizerSpec::of(const Node& node) {
  return {node.attribute<std::int64_t>("low"), node.attribute<std::int64_t>("high"),
          node.attribute<std::int64_t>("zero_point"), node.attribute<std::int64_t>("axis")};
}

std::optional<QuantizerSpec> QuantizerSpec::filling(at::ScalarType type) {
  static const std::map<at::ScalarType, QuantizerSpec> ranges = {{kInt4, {-8, 7}},
                                                                 {kUInt4, {0, 15}},
                                                                 {at::kChar, {-128, 127}},
                                                                 {at::kByte, {0, 255}},
                                                                 {at::kShort, {-32768, 32767}},
                                                                 {at::kUInt16, {0, 65535}}};
  return ranges.contains(type) ? std::optional(ranges.at(type)) : std::nullopt;
}

at::ScalarType QuantizerSpec::code_type() const {
  if (bits() > 8) return low < 0 ? at::kShort : at::kUInt16;
  return low < 0 ? at::kChar : at::kByte;
}

at::ScalarType code_type_of(const Node& quantize, const at::Tensor& zero_point) {
  if (zero_point.defined()) return zero_point.scalar_type();
  const std::int64_t declared = quantize.integer("output_dtype", 0);
  return declared == 0 ? at::kByte : scalar_type_from_onnx(declared);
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
      {"DequantizeLinear", 2, dequantize_linear, kTypeOfSecondInput | kConvertsCodes},
      {"QuantizeLinear", 2, quantize_linear, kGivesIntegers | kConvertsCodes},
      {kBiasQuantizer, 3, bias_quantizer, kFakeQuantizes},
      {kQuantizer, 2, quantizer, kRelays | kFakeQuantizes},
  };
}

}  // namespace bitflock
