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

}  // namespace bitflock
