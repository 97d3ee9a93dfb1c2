#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>

#include "bitflock/exec/layers.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

bool has_constant_parameters(const Node& node, const Graph& graph) {
  if (node.op != "BatchNormalization") return false;
  return std::ranges::all_of(std::array{1, 2, 3, 4}, [&](int input) {
    const at::Tensor values = graph.constant(node, input);
    return values.defined() && values.dim() == 1 &&
           values.sizes() == graph.constant(node, 1).sizes();
  });
}

// y = x * gain + offset, for each channel.
struct Affine {
  at::Tensor gain;
  at::Tensor offset;
  std::string offset_name;
};

std::optional<Affine> affine_of(const Node& node, const Node& layer, const Graph& graph) {
  const at::Tensor weights = graph.constant(layer, 1);
  const std::int64_t channels = weights.size(output_axis(layer, weights));
  const auto exact = [&](std::size_t input) { return graph.constant(node, input).to(at::kDouble); };
  if (has_constant_parameters(node, graph) && exact(1).size(0) == channels) {
    const at::Tensor gain = exact(1) / (exact(4) + node.attribute<float>("epsilon", 1e-5F)).sqrt();
    return Affine{gain, exact(2) - exact(3) * gain, node.inputs[2]};
  }
  if (!node.is_any_of({"Add", "Mul"}) || node.inputs.size() != 2) return std::nullopt;
  const std::size_t input = graph.constant(node, 0).defined() ? 0 : 1;
  const at::Tensor given = graph.constant(node, input);
  const std::int64_t axis = channel_axis(weights);
  if (!given.defined() || given.dim() > weights.dim() || given.numel() != channels ||
      given.dim() < -axis || given.size(axis) != channels)
    return std::nullopt;
  const at::Tensor values = exact(input).flatten();
  return node.op == "Add" ? Affine{at::ones_like(values), values, node.inputs[input]}
                          : Affine{values, at::zeros_like(values), node.inputs[input]};
}

bool can_absorb(const Node& layer, const Graph& graph) {
  if (!is_weighted_layer(graph, layer) || layer.op == "MatMul" || !has_own_filters(layer) ||
      layer.attribute<float>("beta", 1) != 1)
    return false;
  const at::Tensor weights = graph.constant(layer, 1);
  const at::Tensor bias = graph.constant(layer, 2);
  return !layer.has_input(2) ||
         (bias.defined() && bias.sizes() == Ints{weights.size(output_axis(layer, weights))});
}

// Merges at most one node into each layer, and returns whether there was any.
bool fold_norms_once(Graph& graph) {
  const Graph original = graph;
  const Links links(original);
  Builder builder(graph);
  graph.nodes.clear();
  std::set<const Node*> folded;
  for (const Node& node : original.nodes) {
    if (folded.contains(&node)) continue;
    Node& layer = graph.nodes.emplace_back(node);
    const Node* next = links.sole_reader(node.outputs[0]);
    if (next == nullptr || !can_absorb(node, original)) continue;
    const std::optional<Affine> affine = affine_of(*next, node, original);
    if (!affine) continue;
    // A tensor keeps its name, which train.freeze goes by, unless another node reads it too.
    const auto replace = [&](const std::string& name, const at::Tensor& value) {
      if (links.sole_reader(name) == nullptr) return builder.constant(name, value.to(at::kFloat));
      graph.initializers[name] = value.to(at::kFloat);
      return name;
    };
    const at::Tensor weights = original.constant(node, 1);
    layer.name = node.label();
    layer.inputs.resize(3);
    if (next->op != "Add")
      layer.inputs[1] = replace(
          node.inputs[1], weights * along_axis(affine->gain, weights, output_axis(node, weights)));
    layer.inputs[2] =
        node.has_input(2)
            ? replace(node.inputs[2], original.constant(node, 2) * affine->gain + affine->offset)
            : replace(affine->offset_name, affine->offset);
    layer.outputs = {next->outputs[0]};
    folded.insert(next);
  }
  prune(graph);
  return !folded.empty();
}

}  // namespace

Graph fold_batch_norm(Graph graph) {
  while (fold_norms_once(graph)) {
  }
  return graph;
}

Graph make_batch_norm_live(Graph graph, const std::function<bool(const Node&)>& chosen) {
  const Graph original = graph;
  const Links links(original);
  Builder builder(graph);
  for (Node& node : graph.nodes) {
    if (!has_constant_parameters(node, graph) || !chosen(node)) continue;
    for (std::size_t input = 1; input <= 4; ++input) {
      // Exporters share tensors that happen to be equal, and the statistics change in place.
      std::string& name = node.inputs[input];
      const at::Tensor own = graph.initializers.at(name).clone();
      if (links.sole_reader(name) == nullptr) name = builder.fresh_name(name);
      graph.initializers[name] = own;
    }
    node.op = kLiveBatchNorm;
    node.outputs = {node.outputs[0], builder.fresh_name(node.outputs[0] + "_mean"),
                    builder.fresh_name(node.outputs[0] + "_variance")};
  }
  prune(graph);
  return graph;
}

}  // namespace bitflock
