#include "bitflock/exec/curves.h"

#include <algorithm>

#include "bitflock/exec/flow.h"
#include "bitflock/exec/operators.h"

namespace bitflock {

std::vector<Curve> Curve::all_after(const Graph& graph, const Links& links,
                                    const std::string& tensor, bool with_quantizers) {
  constexpr std::size_t kMostNodes = 12;
  const Names outputs = graph.output_names();
  std::vector<Curve> all;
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
    const bool by_value = (has_trait(next, kUnary | kBinary) && next.op != "Cast") ||
                          (with_quantizers && next.op == kQuantizer);
    if (!by_value || !std::ranges::all_of(next.inputs, is_known)) break;
    growing.nodes.push_back(&next);
    inside.insert(latest = next.outputs[0]);
    if (waiting.empty()) all.push_back(growing);
  }
  return all;
}

std::optional<Curve> Curve::after(const Graph& graph, const Links& links,
                                  const std::string& tensor) {
  const std::vector<Curve> all = all_after(graph, links, tensor);
  return all.empty() ? std::nullopt : std::optional(all.back());
}

Formula Curve::formula(const Graph& graph) const {
  Formula formula{input};
  for (const Node* node : nodes) {
    formula.nodes.push_back(*node);
    for (const std::string& name : node->inputs) {
      if (graph.initializers.contains(name))
        formula.constants[name] = graph.initializers.at(name).reshape({});
    }
  }
  return formula;
}

at::Tensor Formula::operator()(const at::Tensor& values) const {
  std::map<std::string, at::Tensor> known = constants;
  at::Tensor latest = known[input] = values;
  for (const Node& node : nodes) {
    Tensors operands;
    for (const std::string& name : node.inputs) operands.push_back(known[name]);
    latest = known[node.outputs[0]] = run_node({node, operands}).front();
  }
  return latest;
}

}  // namespace bitflock
