#include <algorithm>
#include <set>
#include <utility>

#include "bitflock/exec/operators.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

bool is_foldable(const Node& node, const Graph& graph) {
  // Folding these would turn integer weights back into floats.
  if (node.op == "DequantizeLinear" || node.op == "QuantizeLinear" || node.op == kQuantizer ||
      node.op == kBiasQuantizer) {
    return false;
  }
  return std::ranges::all_of(node.inputs, [&](const std::string& input) {
    return input.empty() || graph.initializers.contains(input);
  });
}

}  // namespace

Graph fold_constants(Graph graph) {
  const Names output_names = graph.output_names();
  const std::set<std::string> outputs(output_names.begin(), output_names.end());
  std::map<std::string, std::string> passed_on;
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (std::string& input : node.inputs) {
      if (passed_on.contains(input)) input = passed_on[input];
    }
    const bool makes_output = outputs.contains(node.outputs[0]);
    if (!makes_output && is_foldable(node, graph)) {
      // This also unties equal weights, which exporters share through Identity nodes.
      Tensors inputs;
      for (std::size_t i = 0; i < node.inputs.size(); ++i)
        inputs.push_back(graph.constant(node, i));
      graph.initializers[node.outputs[0]] = run_node({node, inputs}).front().contiguous();
    } else if (!makes_output && node.op == "Identity") {
      passed_on[node.outputs[0]] = node.inputs.at(0);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  prune(graph);
  return graph;
}

}  // namespace bitflock
