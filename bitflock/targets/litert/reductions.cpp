// Operators that merge, normalize or rank the values along some axes.

#include <ATen/TensorOperators.h>

#include "bitflock/graph/builder.h"
#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {
namespace {

// Its result keeps all axes.
Placed reduced(Network& network, Builtin builtin, const Placed& input, const Ints& axes,
               const Coding& coding) {
  Ints places;
  Ints shape = network.shape(input.id);
  for (const std::int64_t axis : axes) shape[places.emplace_back(input.place_of(axis))] = 1;
  std::ranges::sort(places);
  return {network.add(builtin, {input.id, network.numbers(places)}, shape, coding, {Flag{1}}),
          input.order};
}

Builtin builtin_for(const Node& node) {
  static const std::map<std::string, Builtin> builtins = {
      {"GlobalAveragePool", kMean}, {"GlobalMaxPool", kReduceMax},
      {"LogSoftmax", kLogSoftmax},  {"LpNormalization", kL2Normalization},
      {"ReduceMax", kReduceMax},    {"ReduceMean", kMean},
      {"ReduceMin", kReduceMin},    {"ReduceSum", kSum},
      {"Softmax", kSoftmax}};
  return builtins.at(node.op);
}

void reduce(Lowering& lowering, const Node& node) {
  const Builtin builtin = builtin_for(node);
  Network& network = lowering.network();
  const Ending ending = lowering.ending(node.outputs[0], {node.inputs[0]});
  const bool selects = builtin == kReduceMax || builtin == kReduceMin;
  const Placed input =
      selects ? lowering.value(node.inputs[0]) : lowering.operand(node.inputs[0], ending);
  Ints axes = to_ints(lowering.constant(node, 1));
  if (axes.empty() && node.integer("noop_with_empty_axes", 0) != 0) refuse(node, "it has no axes");
  if (axes.empty()) axes = counting(input.order.size());
  if (has_trait(node, kPoolsGlobally)) axes.erase(axes.begin(), axes.begin() + 2);
  const Placed result =
      reduced(network, builtin, input, axes, selects ? network.coding(input.id) : ending.coding);
  lowering.finish(network.reshaped(result, lowering.sizes(node.outputs[0])), ending);
}

void normalize(Lowering& lowering, const Node& node) {
  const Builtin builtin = builtin_for(node);
  Network& network = lowering.network();
  if (node.integer("p", 2) != 2) refuse(node, "LiteRT has only the Euclidean norm");
  Ending ending = lowering.ending(node.outputs[0], node.inputs);
  const bool by_length = builtin == kL2Normalization;
  if (builtin == kLogSoftmax || (by_length && ending.coding.type != at::kChar)) ending.coding = {};
  Placed rows = network.with_last(lowering.value(node.inputs[0]), node.integer("axis", -1));
  rows = network.as(rows, network.coding(rows.id).widened(ending.coding.type));
  lowering.finish(network.map(builtin, rows, fixed_coding(by_length, ending.coding),
                              builtin == kSoftmax ? Options{1.0F} : Options{}),
                  ending);
}

// In float. A file that is calibrated for LiteRT has it spelled with integer kernels.
void layer_norm(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const Ending ending{node.outputs[0]};
  const Placed input = lowering.operand(node.inputs[0], ending);
  const auto with = [&](Builtin builtin, const Placed& value, Id other) {
    return Placed{network.add(builtin, {value.id, other}, network.shape(input.id), {}),
                  input.order};
  };
  Ints axes = counting(input.order.size());
  axes.erase(axes.begin(),
             axes.begin() + at::maybe_wrap_dim(node.integer("axis", -1), std::ssize(axes)));
  const Placed centred = with(kSub, input, reduced(network, kMean, input, axes, {}).id);
  const Placed variance =
      network.combine(kAdd, reduced(network, kMean, with(kMul, centred, centred.id), axes, {}),
                      node.attribute<float>("epsilon", 1e-5F), {});
  Placed result = with(kDiv, centred, network.map(kSqrt, variance, {}).id);
  result = with(kMul, result, lowering.aligned(node.inputs[1], input.order, ending, false));
  if (node.has_input(2))
    result = with(kAdd, result, lowering.aligned(node.inputs[2], input.order, ending, false));
  lowering.finish(result, ending);
}

void arg_max(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  if (node.integer("select_last_index", 0) != 0) refuse(node, "LiteRT takes the first of a tie");
  Placed input = lowering.value(node.inputs[0]);
  if (network.coding(input.id).type == at::kShort) input = network.as(input, {});
  const std::int64_t place = input.place_of(node.integer("axis", 0));
  Ints shape = network.shape(input.id);
  shape.erase(shape.begin() + place);
  const Id places = network.add(kArgMax, {input.id, network.numbers({place})}, shape, {at::kInt},
                                {type_number(at::kInt)});
  const Placed flat = {places, counting(shape.size())};
  shape.insert(shape.begin() + place, 1);
  lowering.set(node.outputs[0], network.reshaped({network.reshaped(flat, shape).id, input.order},
                                                 lowering.sizes(node.outputs[0])));
}

void top_k(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  if (node.integer("largest", 1) == 0) refuse(node, "LiteRT takes only the largest");
  const Placed rows = network.with_last(lowering.value(node.inputs[0]), node.integer("axis", -1));
  const Ints shape = stored(lowering.sizes(node.outputs[0]), rows.order);
  const Id count = network.constant(lowering.constant(node, 1).reshape({}), {at::kInt});
  const Id values = network.add(kTopK, {rows.id, count}, shape, network.coding(rows.id));
  const Id places = network.tensor(shape, {at::kInt});
  network.subgraph.operations.back().outputs.push_back(places);
  lowering.set(node.outputs[0], {values, rows.order});
  lowering.set(node.outputs[1], {places, rows.order});
}

}  // namespace

std::vector<Rule> reduction_rules() {
  return {{"ArgMax", arg_max},       {"GlobalAveragePool", reduce},
          {"GlobalMaxPool", reduce}, {"LayerNormalization", layer_norm},
          {"LogSoftmax", normalize}, {"LpNormalization", normalize},
          {"ReduceMax", reduce},     {"ReduceMean", reduce},
          {"ReduceMin", reduce},     {"ReduceSum", reduce},
          {"Softmax", normalize},    {"TopK", top_k}};
}

}  // namespace bitflock::litert
