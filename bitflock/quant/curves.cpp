#include "bitflock/quant/curves.h"

#include <algorithm>

#include "bitflock/exec/flow.h"
#include "bitflock/exec/operators.h"

namespace bitflock {

std::optional<Curve> Curve::after(const Graph& graph, const Links& links,
                                  const std::string& tensor) {
  constexpr std::size_t kMostNodes = 12;
  const Names outputs = graph.output_names();
  std::optional<Curve> longest;
  Curve growing{tensor};
  TensorSet inside = {tensor};
  // In the graph's order, each with what it reads of the curve.
  std::map<const Node*, TensorSet> waiting;
  std::string latest = tensor;
  while (std::ranges::count(outputs, latest) == 0 && growing.nodes.size() < kMostNodes) {
    for (const Node* reader : links.readers(latest)) waiting[reader].insert(latest);
    if (waiting.empty()) break;
    const Node& next = *waiting.extract(waiting.begin()).key();
    const auto is_known = [&](const std::string& input) {
      const auto constant = graph.initializers.find(input);
      return input.empty() || inside.contains(input) ||
             (constant != graph.initializers.end() && constant->second.numel() == 1);
    };
    if (!has_trait(next, kUnary | kBinary) || next.op == "Cast" ||
        !std::ranges::all_of(next.inputs, is_known))
      break;
    growing.nodes.push_back(&next);
    inside.insert(latest = next.outputs[0]);
    if (waiting.empty()) longest = growing;
  }
  return longest;
}

at::Tensor Curve::of(const Graph& graph, const at::Tensor& values) const {
  std::map<std::string, at::Tensor> known = {{input, values}};
  for (const Node* node : nodes) {
    Tensors operands;
    for (const std::string& name : node->inputs)
      operands.push_back(graph.initializers.contains(name) ? graph.initializers.at(name).reshape({})
                                                           : known[name]);
    known[node->outputs[0]] = run_node({*node, operands}).front();
  }
  return known[output()];
}

}  // namespace bitflock
