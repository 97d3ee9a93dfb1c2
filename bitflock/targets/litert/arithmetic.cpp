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

void pair(Lowering& lowering, const Node& node) {
  static const std::map<std::string, Builtin> builtins = {
      {"Add", kAdd}, {"Div", kDiv}, {"Max", kMaximum}, {"Min", kMinimum}, {"Mod", kFloorMod},
      {"Mul", kMul}, {"Pow", kPow}, {"PRelu", kPRelu}, {"Sub", kSub},     {"Sum", kAdd}};
  if (node.integer("fmod", 0) != 0) refuse(node, "LiteRT's remainder has the divisor's sign");
  Builtin builtin = builtins.at(node.op);
  Ending ending = lowering.ending(node.outputs[0], node.inputs);
  Names operands = node.inputs;
  // With 16 bits, LiteRT 2.4's PRELU can be far off.
  if (runs_in_float(lowering.graph(), node) ||
      (builtin == kPRelu && ending.coding.type == at::kShort)) {
    ending.coding = ending.coding.widened(at::kFloat);
  } else if (builtin == kPow) {
    builtin = kMul;
    operands[1] = operands[0];
  } else if (builtin == kDiv && lowering.example(operands[1]).is_floating_point()) {
    builtin = kMul;
    operands[1] = lowering.with_constant(1 / lowering.example(operands[1]));
  }
  lower_pair(lowering, node, builtin, ending, operands);
}

void pass_on(Lowering& lowering, const Node& node) {
  lowering.set(node.outputs[0], lowering.value(node.inputs[0]));
}

void sum(Lowering& lowering, const Node& node) {
  (node.inputs.size() == 1 ? pass_on : pair)(lowering, node);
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
  if (type == lowering.example(node.inputs[0]).scalar_type()) {
    pass_on(lowering, node);
    return;
  }
  Placed input = lowering.value(node.inputs[0]);
  input = network.as(input, network.coding(input.id).widened(at::kFloat));
  lowering.set(node.outputs[0], network.as(input, {type == at::kLong ? at::kInt : type}));
}

}  // namespace

std::vector<Rule> arithmetic_rules() {
  return {{"Add", pair},        {"Cast", cast},        {"Clip", rectify}, {"Div", pair},
          {"Dropout", pass_on}, {"Identity", pass_on}, {"Max", pair},     {"Min", pair},
          {"Mod", pair},        {"Mul", pair},         {"Pow", pair},     {"PRelu", pair},
          {"Relu", rectify},    {"Sub", pair},         {"Sum", sum}};
}

}  // namespace bitflock::litert
