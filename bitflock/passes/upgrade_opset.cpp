#include <ATen/ops/scalar_tensor.h>

#include <array>

#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

// From opset `since` on, these attributes are the node's further inputs, in this order.
struct MovedAttributes {
  std::string_view op;
  std::int64_t since;
  std::array<std::string_view, 3> attributes;
};

constexpr std::array<MovedAttributes, 6> kMoved = {{
    {"Clip", 11, {"min", "max"}},
    {"Pad", 11, {"pads", "value"}},
    {"ReduceMean", 18, {"axes"}},
    {"Slice", 10, {"starts", "ends", "axes"}},
    {"Squeeze", 13, {"axes"}},
    {"Unsqueeze", 13, {"axes"}},
}};

void move_to_inputs(Node& node, const MovedAttributes& moved, Builder& builder) {
  for (std::size_t i = 0; i < moved.attributes.size(); ++i) {
    const auto found = node.attributes.find(moved.attributes[i]);
    if (found == node.attributes.end()) continue;
    const at::Tensor value = std::holds_alternative<float>(found->second)
                                 ? at::scalar_tensor(std::get<float>(found->second))
                                 : int_tensor(node.attribute<Ints>(found->first));
    node.inputs.resize(i + 1);
    node.inputs.push_back(
        builder.constant(fmt::format("{}_{}", node.label(), found->first), value));
    node.attributes.erase(found);
  }
}

// The ranks that can be told without running the graph.
std::map<std::string, std::int64_t> known_ranks(const Graph& graph) {
  std::map<std::string, std::int64_t> ranks;
  for (const Port& output : graph.outputs) {
    if (output.shape) ranks[output.name] = std::ssize(*output.shape);
  }
  for (const Node& node : graph.nodes) {
    if (node.op == "Gemm" || node.op == "Flatten") ranks[node.outputs[0]] = 2;
  }
  for (const Node& node : graph.nodes) {
    if (node.op == "Identity" && node.has_input(0) && ranks.contains(node.outputs[0])) {
      ranks[node.inputs[0]] = ranks[node.outputs[0]];
    }
  }
  return ranks;
}

// Before opset 13, Softmax took all axes from `axis` on as one.
void upgrade_softmax(Node& node, const std::map<std::string, std::int64_t>& ranks,
                     Builder& builder) {
  const std::int64_t axis = node.integer("axis", 1);
  node.attributes["axis"] = axis;
  const auto is_last_of = [&](const std::string& name) {
    return ranks.contains(name) && ranks.at(name) == axis + 1;
  };
  if (axis == -1 || is_last_of(node.inputs.at(0)) || is_last_of(node.outputs[0])) return;
  const std::string& base = node.outputs[0];
  const std::string rows = builder.node("Flatten", base + "_rows", node.inputs, {{"axis", axis}});
  node.inputs = {builder.node("Softmax", base + "_flat", {rows}),
                 builder.node("Shape", base + "_shape", node.inputs)};
  node.op = "Reshape";
  node.attributes.clear();
}

}  // namespace

Graph upgrade_opset(Graph graph) {
  const auto ranks = known_ranks(graph);
  Builder builder(graph);
  for (Node& node : builder.take_nodes()) {
    for (const MovedAttributes& moved : kMoved) {
      if (node.op == moved.op && graph.opset < moved.since) move_to_inputs(node, moved, builder);
    }
    if (node.op == "Softmax" && graph.opset < 13) upgrade_softmax(node, ranks, builder);
    if (node.op == "BatchNormalization") {
      node.attributes.erase("spatial");
      node.attributes.erase("training_mode");
      node.outputs.resize(1);
    }
    if (node.op == "Dropout")
      node = {"Identity", node.name, {node.inputs.at(0)}, {node.outputs[0]}};
    graph.nodes.push_back(std::move(node));
  }
  if (graph.opset <= kWorkingOpset) {
    graph.opset = kWorkingOpset;
    graph.ir_version = kWorkingIrVersion;
  }
  return graph;
}

}  // namespace bitflock
