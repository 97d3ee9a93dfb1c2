// Element-wise operators and reductions.

#include <ATen/TensorOperators.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>

#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

using Call = const OpCall&;

Tensors divide(Call call) {
  return {call[0].is_floating_point() ? call[0] / call[1] : call[0].div(call[1], "trunc")};
}

Tensors clip(Call call) {
  if (!call[0].is_floating_point()) {
    const at::Tensor raised = call[1].defined() ? call[0].maximum(call[1]) : call[0];
    return {call[2].defined() ? raised.minimum(call[2]) : raised};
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

Tensors leaky_relu(Call call) {
  return {at::leaky_relu(call[0], call.node.attribute<float>("alpha", 0.01F))};
}

Tensors cast(Call call) {
  return {call[0].to(scalar_type_from_onnx(call.node.attribute<std::int64_t>("to")))};
}

Tensors reduce_mean(Call call) {
  const Ints axes = to_ints(call[1]);
  if (axes.empty() && call.node.integer("noop_with_empty_axes", 0) != 0) return {call[0]};
  return {call[0].mean(axes, call.node.integer("keepdims", 1) != 0)};
}

}  // namespace

std::vector<Operator> arithmetic_operators() {
  return {
      {"Add", 2, [](Call call) { return Tensors{call[0] + call[1]}; }},
      {"Cast", 1, cast},
      {"Clip", 1, clip},
      {"Div", 2, divide},
      {"Exp", 1, [](Call call) { return Tensors{call[0].exp()}; }},
      {"HardSigmoid", 1, hard_sigmoid},
      {"HardSwish", 1, [](Call call) { return Tensors{at::hardswish(call[0])}; }},
      {"LeakyRelu", 1, leaky_relu},
      {"Mul", 2, [](Call call) { return Tensors{call[0] * call[1]}; }},
      {"ReduceMean", 1, reduce_mean},
      {"Relu", 1, [](Call call) { return Tensors{call[0].relu()}; }},
      {"Sigmoid", 1, [](Call call) { return Tensors{call[0].sigmoid()}; }},
      {"Softmax", 1,
       [](Call call) { return Tensors{call[0].softmax(call.node.integer("axis", -1))}; }},
      {"Sqrt", 1, [](Call call) { return Tensors{call[0].sqrt()}; }},
      {"Sub", 2, [](Call call) { return Tensors{call[0] - call[1]}; }},
      {"Tanh", 1, [](Call call) { return Tensors{call[0].tanh()}; }},
  };
}

}  // namespace bitflock
