#include <algorithm>

#include "bitflock/exec/flow.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/tensor_ceiling.h"
#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/lookups.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

// No ONNX file could hold a larger one.
constexpr std::size_t kLargestConstantMebibytes = 2048;

bool is_foldable(const Node& node, const Graph& graph) {
  // Folding these would turn integer weights back into floats, or into wider integers.
  if (has_trait(node, kConvertsCodes | kFakeQuantizes)) return false;
  const at::Tensor first = graph.constant(node, 0);
  if (first.defined() && is_four_bit(first.scalar_type())) return false;
  const bool may_give_sequence =
      node.op.find("Sequence") != std::string::npos || !node.bodies().empty();
  return is_supported(node.op) && !may_give_sequence &&
         std::ranges::all_of(node.inputs, [&](const std::string& input) {
           return input.empty() || graph.initializers.contains(input);
         });
}

// This also unties equal weights, which exporters share through Identity nodes.
void fold(const Node& node, Graph& graph) {
  Tensors inputs;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) inputs.push_back(graph.constant(node, i));
  const TensorCeiling ceiling(kLargestConstantMebibytes);
  const Tensors outputs = run_node({node, inputs});
  try {
    for (std::size_t i = 0; i < std::min(outputs.size(), node.outputs.size()); ++i)
      graph.initializers[node.outputs[i]] = outputs[i].contiguous();
  } catch (...) {  // an Expand takes its memory only here
    blame(node);
  }
}

Graph fold_once(Graph graph) {
  const Flow flow(graph);
  const Names outputs = graph.output_names();
  const auto is_output = [&](const std::string& name) {
    return std::ranges::count(outputs, name) > 0;
  };
  std::map<std::string, std::string> passed_on;
  std::vector<Node> folded;
  for (Node& node : std::exchange(graph.nodes, {})) {
    const bool casts_float_to_float = node.op == "Cast" && node.has_input(0) &&
                                      flow.is_activation(node.inputs[0]) &&
                                      node.integer("to", 0) == onnx_type_of(at::kFloat);
    for (std::string& input : node.inputs) {
      if (passed_on.contains(input)) input = passed_on[input];
    }
    const bool makes_output = std::ranges::any_of(node.outputs, is_output);
    if (!makes_output && is_foldable(node, graph)) {
      fold(node, graph);
      folded.push_back(std::move(node));
    } else if (!makes_output && (node.op == "Identity" || casts_float_to_float)) {
      passed_on[node.outputs[0]] = node.inputs.at(0);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  note_codebooks(graph, folded);
  prune(graph);
  return graph;
}

}  // namespace

Graph fold_constants(Graph graph) {
  graph = fold_once(std::move(graph));
  // Of its second input a CastLike needs only the type, so a constant that it casts stays one.
  const Flow flow(graph);
  bool changed = false;
  for (Node& node : graph.nodes) {
    if (node.op != "CastLike" || !node.has_input(1) || !flow.is_activation(node.inputs[1]))
      continue;
    node = {"Cast",
            node.name,
            {node.inputs[0]},
            node.outputs,
            {{"to", std::int64_t{onnx_type_of(at::kFloat)}}}};
    changed = true;
  }
  return changed ? fold_once(std::move(graph)) : graph;
}

}  // namespace bitflock
