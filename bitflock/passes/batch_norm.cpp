#include <ATen/TensorOperators.h>

#include <algorithm>
#include <array>
#include <set>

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

std::int64_t filter_axis(const Node& layer) {
  return layer.op == "Gemm" && layer.integer("transB", 0) == 0 ? 1 : 0;
}

bool can_absorb(const Node& layer, const Node& norm, const Graph& graph) {
  const bool plain_gemm = layer.op == "Gemm" && layer.attribute<float>("beta", 1) == 1;
  if ((layer.op != "Conv" && !plain_gemm) || !has_constant_parameters(norm, graph)) return false;
  const at::Tensor weights = graph.constant(layer, 1);
  const at::Tensor bias = graph.constant(layer, 2);
  const at::IntArrayRef channels = graph.constant(norm, 1).sizes();
  return weights.defined() && weights.dim() > 1 &&
         weights.size(filter_axis(layer)) == channels[0] &&
         (!layer.has_input(2) || (bias.defined() && bias.sizes() == channels));
}

}  // namespace

Graph fold_batch_norm(Graph graph) {
  const Graph original = graph;
  const Links links(original);
  Builder builder(graph);
  graph.nodes.clear();
  std::set<const Node*> folded;
  for (const Node& node : original.nodes) {
    if (folded.contains(&node)) continue;
    Node& layer = graph.nodes.emplace_back(node);
    const Node* norm = links.sole_reader(node.outputs[0]);
    if (norm == nullptr || !can_absorb(node, *norm, original)) continue;
    const auto exact = [&](const Node& owner, std::size_t input) {
      return original.constant(owner, input).to(at::kDouble);
    };
    const at::Tensor gain =
        exact(*norm, 1) / (exact(*norm, 4) + norm->attribute<float>("epsilon", 1e-5F)).sqrt();
    const at::Tensor weights = exact(node, 1);
    const at::Tensor offset =
        node.has_input(2) ? exact(node, 2) - exact(*norm, 3) : -exact(*norm, 3);
    const at::ScalarType type = original.constant(node, 1).scalar_type();
    // A tensor keeps its name, which train.freeze goes by, unless another node reads it too.
    const auto replace = [&](const std::string& name, const at::Tensor& value) {
      if (links.sole_reader(name) == nullptr) return builder.constant(name, value.to(type));
      graph.initializers[name] = value.to(type);
      return name;
    };
    layer.inputs = {node.inputs[0],
                    replace(node.inputs[1], weights * along_axis(gain, weights, filter_axis(node))),
                    replace(node.has_input(2) ? node.inputs[2] : norm->inputs[2],
                            offset * gain + exact(*norm, 2))};
    layer.outputs = {norm->outputs[0]};
    folded.insert(norm);
  }
  prune(graph);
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
