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

Tensors bit_shift(Call call) {
  const bool left = call.node.attribute<std::string>("direction") == "LEFT";
  return {left ? call[0].bitwise_left_shift(call[1]) : call[0].bitwise_right_shift(call[1])};
}

Tensors shrink(Call call) {
  const at::Tensor nearer = call[0] - call[0].sign() * call.node.attribute<float>("bias", 0);
  return {at::where(call[0].abs() > call.node.attribute<float>("lambd", 0.5F), nearer, 0)};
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

Tensors add_all(Call call) {
  at::Tensor result = call[0];
  for (const at::Tensor& next : call.inputs.subspan(1)) result = result + next;
  return {result};
}

}  // namespace

std::vector<Operator> arithmetic_operators() {
  using at::Tensor;
  return {
      {"Abs", 1, unary<&Tensor::abs>, kUnary},
      {"Acos", 1, unary<&Tensor::acos>, kUnary},
      {"Acosh", 1, unary<&Tensor::acosh>, kUnary},
      {"Add", 2, add_all, kBinary | kJoinsBfloat16 | kInOpset11},
      {"And", 2, chained<&Tensor::logical_and>},
      {"Asin", 1, unary<&Tensor::asin>, kUnary},
      {"Asinh", 1, unary<&Tensor::asinh>, kUnary},
      {"Atan", 1, unary<&Tensor::atan>, kUnary},
      {"Atanh", 1, unary<&Tensor::atanh>, kUnary},
      {"BitShift", 2, bit_shift},
      {"BitwiseAnd", 2, chained<&Tensor::bitwise_and>},
      {"BitwiseNot", 1, unary<&Tensor::bitwise_not>},
      {"BitwiseOr", 2, chained<&Tensor::bitwise_or>},
      {"BitwiseXor", 2, chained<&Tensor::bitwise_xor>},
      {"Cast", 1, cast, kUnary | kRelays | kInOpset11},
      {"CastLike", 2, [](Call call) { return Tensors{converted(call[0], call[1].scalar_type())}; },
       kTypeOfSecondInput | kTakesNumbers},
      {"Ceil", 1, unary<&Tensor::ceil>, kUnary},
      {"Celu", 1, [](Call call) { return Tensors{at::celu(call[0], alpha_of(call, 1))}; }, kUnary},
      {"Clip", 1, clip, kUnary | kRectifier | kTakesNumbers | kTakesBfloat16 | kInOpset11},
      {"Cos", 1, unary<&Tensor::cos>, kUnary},
      {"Cosh", 1, unary<&Tensor::cosh>, kUnary},
      {"Div", 2, divide, kBinary | kInOpset11},
      {"Elu", 1, [](Call call) { return Tensors{at::elu(call[0], alpha_of(call, 1))}; },
       kUnary | kInOpset11},
      {"Equal", 2, chained<&Tensor::eq>, kGivesIntegers},
      {"Erf", 1, unary<&Tensor::erf>, kUnary},
      {"Exp", 1, unary<&Tensor::exp>, kUnary | kInOpset11},
      {"Floor", 1, unary<&Tensor::floor>, kUnary},
      {"Gelu", 1, gelu, kUnary},
      {"Greater", 2, chained<&Tensor::gt>, kGivesIntegers},
      {"GreaterOrEqual", 2, chained<&Tensor::ge>, kGivesIntegers},
      {"HardSigmoid", 1, hard_sigmoid, kUnary | kInOpset11},
      {"HardSwish", 1, [](Call call) { return Tensors{at::hardswish(call[0])}; },
       kUnary | kTakesBfloat16 | kInOpset11},
      {"IsInf", 1, is_infinite, kGivesIntegers},
      {"IsNaN", 1, unary<&Tensor::isnan>, kGivesIntegers},
      {"LeakyRelu", 1,
       [](Call call) { return Tensors{at::leaky_relu(call[0], alpha_of(call, 0.01F))}; },
       kUnary | kHomogeneous | kTakesBfloat16 | kInOpset11},
      {"Less", 2, chained<&Tensor::lt>, kGivesIntegers},
      {"LessOrEqual", 2, chained<&Tensor::le>, kGivesIntegers},
      {"Log", 1, unary<&Tensor::log>, kUnary},
      {"Max", 1, chained<&Tensor::maximum>, kBinary},
      {"Mean", 1,
       [](Call call) { return Tensors{add_all(call).front() / std::ssize(call.inputs)}; }, kBinary},
      {"Min", 1, chained<&Tensor::minimum>, kBinary},
      {"Mish", 1, [](Call call) { return Tensors{at::mish(call[0])}; }, kUnary},
      {"Mod", 2, modulo},
      {"Mul", 2, chained<&Tensor::mul>, kBinary | kInOpset11},
      {"Neg", 1, unary<&Tensor::neg>, kUnary},
      {"Not", 1, unary<&Tensor::logical_not>},
      {"Or", 2, chained<&Tensor::logical_or>},
      {"PRelu", 2,
       [](Call call) { return Tensors{at::where(call[0] > 0, call[0], call[0] * call[1])}; },
       kBinary | kHomogeneous | kHasWeights | kInOpset11},
      {"Pow", 2, power, kBinary | kInOpset11},
      {"Reciprocal", 1, unary<&Tensor::reciprocal>, kUnary},
      {"Relu", 1, unary<&Tensor::relu>,
       kUnary | kRectifier | kHomogeneous | kTakesBfloat16 | kInOpset11},
      {"Round", 1, unary<&Tensor::round>, kUnary},
      {"Selu", 1, selu, kUnary},
      {"Shrink", 1, shrink, kUnary},
      {"Sigmoid", 1, unary<&Tensor::sigmoid>, kUnary | kGivesProbabilities | kInOpset11},
      {"Sign", 1, unary<&Tensor::sign>, kUnary},
      {"Sin", 1, unary<&Tensor::sin>, kUnary},
      {"Sinh", 1, unary<&Tensor::sinh>, kUnary},
      {"Softplus", 1, [](Call call) { return Tensors{at::softplus(call[0])}; }, kUnary},
      {"Softsign", 1, [](Call call) { return Tensors{call[0] / (call[0].abs() + 1)}; }, kUnary},
      {"Sqrt", 1, unary<&Tensor::sqrt>, kUnary | kInOpset11},
      {"Sub", 2, [](Call call) { return Tensors{call[0] - call[1]}; }, kBinary | kInOpset11},
      {"Sum", 1, add_all, kBinary},
      {"Swish", 1,
       [](Call call) { return Tensors{call[0] * (call[0] * alpha_of(call, 1)).sigmoid()}; },
       kUnary},
      {"Tan", 1, unary<&Tensor::tan>, kUnary},
      {"Tanh", 1, unary<&Tensor::tanh>, kUnary | kInOpset11},
      {"ThresholdedRelu", 1,
       [](Call call) { return Tensors{at::threshold(call[0], alpha_of(call, 1), 0)}; }, kUnary},
      {"Where", 3, [](Call call) { return Tensors{at::where(call[0], call[1], call[2])}; },
       kTypeOfSecondInput},
      {"Xor", 2, chained<&Tensor::logical_xor>},
  };
}

}  // namespace bitflock
