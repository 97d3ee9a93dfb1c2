// Element-wise operators.

#include <ATen/TensorOperators.h>
#include <ATen/ops/celu.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/threshold.h>
#include <ATen/ops/where.h>

#include "bitflock/exec/operators.h"
#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

using Call = const OpCall&;

Tensors divide(Call call) {
  return {call[0].is_floating_point() ? call[0] / call[1] : call[0].div(call[1], "trunc")};
}

Tensors clip(Call call) {
  if (!call[0].is_floating_point()) {
    const at::Tensor raised = call[1].defined() ? call[0].clamp_min(call[1].item()) : call[0];
    return {call[2].defined() ? raised.clamp_max(call[2].item()) : raised};
  }
  // Unlike clamp, hardtanh passes no gradient at its bounds, and so agrees with Relu.
  const auto bound = [&](std::size_t index, float none) {
    return call[index].defined() ? call[index].item<float>() : none;
  };
  constexpr float kLargest = std::numeric_limits<float>::max();
  return {at::hardtanh(call[0], bound(1, -kLargest), bound(2, kLargest))};
}

Tensors hard_sigmoid(Call call) {
  const auto alpha = call.node.attribute<float>("alpha", 0.2F);
  return {at::hardtanh(call[0] * alpha + call.node.attribute<float>("beta", 0.5F), 0, 1)};
}

Tensors cast(Call call) {
  return {converted(call[0], scalar_type_from_onnx(call.node.attribute<std::int64_t>("to")))};
}

float alpha_of(Call call, float fallback) { return call.node.attribute<float>("alpha", fallback); }

Tensors selu(Call call) {
  return {at::elu(call[0], alpha_of(call, 1.67326319F),
                  call.node.attribute<float>("gamma", 1.05070102F))};
}

Tensors gelu(Call call) {
  return {at::gelu(call[0], call.node.attribute<std::string>("approximate", "none"))};
}

Tensors modulo(Call call) {
  return {call.node.integer("fmod", 0) != 0 ? call[0].fmod(call[1]) : call[0].remainder(call[1])};
}

Tensors power(Call call) {
  // Squares are common in normalizations, and far quicker with a plain number as the exponent.
  const bool plain = call[1].dim() == 0 && call[1].is_cpu() && !call[1].requires_grad() &&
                     call[0].is_floating_point();
  return {plain ? call[0].pow(call[1].item()) : call[0].pow(call[1]).to(call[0].scalar_type())};
}

Tensors is_infinite(Call call) {
  const at::Tensor above = call[0].isposinf().mul(call.node.integer("detect_positive", 1) != 0);
  return {above.logical_or(call[0].isneginf().mul(call.node.integer("detect_negative", 1) != 0))};
}

template <at::Tensor (at::Tensor::*Function)() const>
Tensors unary(Call call) {
  return {(call[0].*Function)()};
}

// Of any number of inputs, from the left.
template <at::Tensor (at::Tensor::*Function)(const at::Tensor&) const>
Tensors chained(Call call) {
  at::Tensor result = call[0];
  for (const at::Tensor& next : call.inputs.subspan(1)) result = (result.*Function)(next);
  return {result};
}

Tensors sum(Call call) {
  at::Tensor result = call[0];
  for (const at::Tensor& next : call.inputs.subspan(1)) result = result + next;
  return {result};
}

}  // namespace

std::vector<Operator> arithmetic_operators() {
  using at::Tensor;
  return {
      {"Abs", 1, unary<&Tensor::abs>},
      {"Add", 2, sum},
      {"And", 2, chained<&Tensor::logical_and>},
      {"Atan", 1, unary<&Tensor::atan>},
      {"Cast", 1, cast},
      {"CastLike", 2, [](Call call) { return Tensors{converted(call[0], call[1].scalar_type())}; }},
      {"Ceil", 1, unary<&Tensor::ceil>},
      {"Celu", 1, [](Call call) { return Tensors{at::celu(call[0], alpha_of(call, 1))}; }},
      {"Clip", 1, clip},
      {"Cos", 1, unary<&Tensor::cos>},
      {"Div", 2, divide},
      {"Elu", 1, [](Call call) { return Tensors{at::elu(call[0], alpha_of(call, 1))}; }},
      {"Equal", 2, chained<&Tensor::eq>},
      {"Erf", 1, unary<&Tensor::erf>},
      {"Exp", 1, unary<&Tensor::exp>},
      {"Floor", 1, unary<&Tensor::floor>},
      {"Gelu", 1, gelu},
      {"Greater", 2, chained<&Tensor::gt>},
      {"GreaterOrEqual", 2, chained<&Tensor::ge>},
      {"HardSigmoid", 1, hard_sigmoid},
      {"HardSwish", 1, [](Call call) { return Tensors{at::hardswish(call[0])}; }},
      {"IsInf", 1, is_infinite},
      {"IsNaN", 1, unary<&Tensor::isnan>},
      {"LeakyRelu", 1,
       [](Call call) { return Tensors{at::leaky_relu(call[0], alpha_of(call, 0.01F))}; }},
      {"Less", 2, chained<&Tensor::lt>},
      {"LessOrEqual", 2, chained<&Tensor::le>},
      {"Log", 1, unary<&Tensor::log>},
      {"Max", 1, chained<&Tensor::maximum>},
      {"Mean", 1, [](Call call) { return Tensors{sum(call).front() / std::ssize(call.inputs)}; }},
      {"Min", 1, chained<&Tensor::minimum>},
      {"Mish", 1, [](Call call) { return Tensors{at::mish(call[0])}; }},
      {"Mod", 2, modulo},
      {"Mul", 2, chained<&Tensor::mul>},
      {"Neg", 1, unary<&Tensor::neg>},
      {"Not", 1, unary<&Tensor::logical_not>},
      {"Or", 2, chained<&Tensor::logical_or>},
      {"PRelu", 2,
       [](Call call) { return Tensors{at::where(call[0] > 0, call[0], call[0] * call[1])}; }},
      {"Pow", 2, power},
      {"Reciprocal", 1, unary<&Tensor::reciprocal>},
      {"Relu", 1, unary<&Tensor::relu>},
      {"Round", 1, unary<&Tensor::round>},
      {"Selu", 1, selu},
      {"Sigmoid", 1, unary<&Tensor::sigmoid>},
      {"Sign", 1, unary<&Tensor::sign>},
      {"Sin", 1, unary<&Tensor::sin>},
      {"Softplus", 1, [](Call call) { return Tensors{at::softplus(call[0])}; }},
      {"Softsign", 1, [](Call call) { return Tensors{call[0] / (call[0].abs() + 1)}; }},
      {"Sqrt", 1, unary<&Tensor::sqrt>},
      {"Sub", 2, [](Call call) { return Tensors{call[0] - call[1]}; }},
      {"Sum", 1, sum},
      {"Swish", 1,
       [](Call call) { return Tensors{call[0] * (call[0] * alpha_of(call, 1)).sigmoid()}; }},
      {"Tanh", 1, unary<&Tensor::tanh>},
      {"ThresholdedRelu", 1,
       [](Call call) { return Tensors{at::threshold(call[0], alpha_of(call, 1), 0)}; }},
      {"Where", 3, [](Call call) { return Tensors{at::where(call[0], call[1], call[2])}; }},
      {"Xor", 2, chained<&Tensor::logical_xor>},
  };
}

}  // namespace bitflock
