#include "bitflock/graph/layers.h"

#include <ATen/ops/arange.h>
#include "bitflock/graph/flow.h"

namespace bitflock {

bool takes_expectation(const Graph& graph, const Node& node) {
  if (node.op != "Conv" || node.has_input(2)) return false;
  const at::Tensor weights = graph.constant(node, 1);
  return weights.defined() && weights.dim() == 4 && weights.numel() > 1 &&
         weights.numel() == weights.size(1) &&
         weights.flatten().equal(at::arange(weights.numel(), weights.options()));
}

bool is_weighted_layer(const Graph& graph, const Node& node) {
  if (!multiplies(node) || takes_expectation(graph, node)) return false;
  const at::Tensor weights = graph.constant(node, 1);
  return weights.defined() && weights.scalar_type() == at::kFloat && weights.numel() > 0 &&
         (node.op.starts_with("Conv") ? weights.dim() > 2 : weights.dim() == 2);
}

std::int64_t output_axis(const Node& layer, const at::Tensor& weights) {
  if (layer.op == "ConvTranspose") return 1;
  return layer.op == "Conv" || layer.integer("transB", 0) != 0 ? 0 : weights.dim() - 1;
}

bool has_own_filters(const Node& layer) {
  return layer.op != "ConvTranspose" || layer.integer("group", 1) == 1;
}

std::int64_t channel_axis(const at::Tensor& weights) { return 1 - weights.dim(); }

std::string own_bias(const Node& layer, const Graph& graph, const Links& links) {
  const Node* next = links.sole_reader(layer.outputs[0]);
  std::string name = layer.has_input(2) ? layer.inputs[2] : "";
  if (layer.op == "MatMul" && next != nullptr && next->op == "Add")
    name = next->inputs[graph.constant(*next, 0).defined() ? 0 : 1];
  if (!graph.initializers.contains(name) || links.sole_reader(name) == nullptr ||
      !has_own_filters(layer))
    return "";
  const at::Tensor weights = graph.constant(layer, 1);
  const bool fits =
      graph.initializers.at(name).sizes() == Ints{weights.size(output_axis(layer, weights))};
  return fits && layer.attribute<float>("beta", 1) == 1 ? name : "";
}

}  // namespace bitflock
