// Operators on each value of one or more tensors.

#include <ATen/TensorOperators.h>

#include "bitflock/targets/litert/kernels.h"
#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {
namespace {

void lower_pair(Lowering& lowering, const Node& node, Builtin builtin, Ending ending,
                const Names& operands) {
  if (operands.size() != 2) refuse(node, "it does not have two operands");
  const Ints sizes = lowering.sizes(node.outputs[0]);
  const Ints order = lowering.leading_order(operands, sizes.size());
  const bool selects = builtin == kMaximum || builtin == kMinimum;
  Options options;
  if (builtin.options != 0) options = {ending.fuse()};
  // Else the scales of 16-bit codes would have to be powers of two.
  if (builtin == kAdd || builtin == kSub) options.emplace_back(Flag{0});
  Ids inputs;
  for (const std::string& name : operands)
    inputs.push_back(lowering.aligned(name, order, ending, selects));
  lowering.finish(
      {lowering.network().add(builtin, inputs, stored(sizes, order), ending.coding, options),
       order},
      ending);
}

template <const Builtin& Kind>
void pair(Lowering& lowering, const Node& node) {
  lower_pair(lowering, node, Kind, lowering.ending(node.outputs[0], node.inputs), node.inputs);
}

void pair_without_codes(Lowering& lowering, const Node& node, Builtin builtin) {
  Ending ending = lowering.ending(node.outputs[0], node.inputs);
  ending.coding = ending.coding.widened(at::kFloat);
  lower_pair(lowering, node, builtin, ending, node.inputs);
}

void divide(Lowering& lowering, const Node& node) {
  const at::Tensor& divisor = lowering.example(node.inputs[1]);
  if (!lowering.is_constant(node.inputs[1]) || !divisor.is_floating_point())
    return pair_without_codes(lowering, node, kDiv);
  lower_pair(lowering, node, kMul, lowering.ending(node.outputs[0], node.inputs),
             {node.inputs[0], lowering.with_constant(1 / divisor)});
}

void power(Lowering& lowering, const Node& node) {
  if (runs_in_float(lowering.graph(), node)) return pair_without_codes(lowering, node, kPow);
  lower_pair(lowering, node, kMul, lowering.ending(node.outputs[0], node.inputs),
             {node.inputs[0], node.inputs[0]});
}

// With 16 bits, LiteRT 2.4's kernel can be far off.
void leak(Lowering& lowering, const Node& node) {
  if (lowering.ending(node.outputs[0], node.inputs).coding.type == at::kShort)
    return pair_without_codes(lowering, node, kPRelu);
  pair<kPRelu>(lowering, node);
}

void remainder(Lowering& lowering, const Node& node) {
  if (node.integer("fmod", 0) != 0) refuse(node, "LiteRT's remainder has the divisor's sign");
  pair_without_codes(lowering, node, kFloorMod);
}

void pass_on(Lowering& lowering, const Node& node) {
  lowering.set(node.outputs[0], lowering.value(node.inputs[0]));
}

void sum(Lowering& lowering, const Node& node) {
  (node.inputs.size() == 1 ? pass_on : pair<kAdd>)(lowering, node);
}

void rectify(Lowering& lowering, const Node& node) {
  const std::optional<Bounds> bounds = bounds_of(lowering.graph(), &node);
  if (!bounds) refuse(node, "its bounds are no constants");
  Network& network = lowering.network();
  const Ending ending = lowering.ending(node.outputs[0], {node.inputs[0]});
  const Placed input = network.as(lowering.value(node.inputs[0]), ending.coding);
  lowering.finish(network.clamped(input, *bounds), ending);
}

void cast(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const at::ScalarType type = lowering.example(node.outputs[0]).scalar_type();
  if (type == lowering.example(node.inputs[0]).scalar_type()) return pass_on(lowering, node);
  Placed input = lowering.value(node.inputs[0]);
  input = network.as(input, network.coding(input.id).widened(at::kFloat));
  lowering.set(node.outputs[0], network.as(input, {type == at::kLong ? at::kInt : type}));
}

}  // namespace

std::vector<Rule> arithmetic_rules() {
  return {{"Add", pair<kAdd>},     {"Cast", cast},          {"Clip", rectify},
          {"Div", divide},         {"Dropout", pass_on},    {"Identity", pass_on},
          {"Max", pair<kMaximum>}, {"Min", pair<kMinimum>}, {"Mod", remainder},
          {"Mul", pair<kMul>},     {"Pow", power},          {"PRelu", leak},
          {"Relu", rectify},       {"Sub", pair<kSub>},     {"Sum", sum}};
}

}  // namespace bitflock::litert
