#include "bitflock/exec/layers.h"

#include <ATen/ops/arange.h>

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
         (has_trait(node, kConvolves) ? weights.dim() > 2 : weights.dim() == 2);
}

std::int64_t output_axis(const Node& layer, const at::Tensor& weights) {
  if (has_trait(layer, kFiltersOnSecondAxis)) return 1;
  return has_trait(layer, kConvolves) || layer.integer("transB", 0) != 0 ? 0 : weights.dim() - 1;
}

bool has_own_filters(const Node& layer) {
  return !has_trait(layer, kFiltersOnSecondAxis) || layer.integer("group", 1) == 1;
}

bool is_depthwise(const Node& layer, const at::Tensor& weights) {
  const std::int64_t groups = layer.integer("group", 1);
  return layer.op == "Conv" && groups > 1 && weights.size(0) == groups && weights.size(1) == 1;
}

bool is_pointwise(const Node& layer, at::IntArrayRef weights) {
  const auto all_are = [&](const char* key, std::int64_t value) {
    return std::ranges::all_of(layer.attribute<Ints>(key, Ints{}),
                               [&](std::int64_t size) { return size == value; });
  };
  return layer.op == "Conv" && weights.size() == 4 && weights[2] * weights[3] == 1 &&
         layer.integer("group", 1) == 1 && all_are("strides", 1) && all_are("pads", 0);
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

std::optional<Bounds> bounds_of(const Graph& graph, const Node* node) {
  if (node != nullptr && node->op == "Relu") return Bounds{.floor = 0};
  if (node == nullptr || node->op != "Clip") return std::nullopt;
  Bounds bounds;
  for (const std::size_t input : {1, 2}) {
    if (!node->has_input(input)) continue;
    const at::Tensor bound = graph.constant(*node, input);
    if (!bound.defined() || bound.numel() != 1) return std::nullopt;
    (input == 1 ? bounds.floor : bounds.ceiling) = bound.item<float>();
  }
  return bounds.floor <= bounds.ceiling ? std::optional(bounds) : std::nullopt;
}

const Node* final_activation(const Graph& graph, const std::string& output) {
  const Links links(graph);
  const Node* node = links.producer(output);
  while (node != nullptr && has_trait(*node, kRelays)) node = links.producer(node->inputs[0]);
  return node != nullptr && has_trait(*node, kGivesProbabilities) ? node : nullptr;
}

}  // namespace bitflock
