#include "bitflock/quant/integer_only.h"

#include <ATen/TensorOperators.h>

#include <ranges>

#include "bitflock/exec/layers.h"
#include "bitflock/graph/builder.h"
#include "bitflock/quant/insert.h"

namespace bitflock {
namespace {

bool decodes(const Node& node, const Graph& graph, const Flow& flow) {
  if (flow.in_postprocessing(node)) return node.op != "ArgMax";
  return node.is_any_of({"Concat", "Exp", "Gather", "Pow", "Slice", "Split"}) ||
         takes_expectation(graph, node) || litert::runs_in_float(graph, node);
}

// Whether the layer that alone reads a normalization has taken over its gain and shift.
bool fold_into_reader(Graph& graph, const Graph& original, const Links& links, const Node& norm,
                      const at::Tensor& gain) {
  const Node* layer = links.sole_reader(norm.outputs[0]);
  if (layer == nullptr || !is_weighted_layer(original, *layer) || has_trait(*layer, kConvolves) ||
      layer->integer("transA", 0) != 0 || links.sole_reader(layer->inputs[1]) == nullptr ||
      graph.codebooks.contains(layer->inputs[1]))
    return false;
  const std::string bias = own_bias(*layer, original, links);
  const at::Tensor shift = original.constant(norm, 2);
  if (shift.defined() && bias.empty()) return false;
  const at::Tensor weights = original.constant(*layer, 1);
  const std::int64_t inputs_axis = 1 - output_axis(*layer, weights);
  graph.initializers[layer->inputs[1]] = weights * along_axis(gain, weights, inputs_axis);
  if (shift.defined())
    graph.initializers[bias] =
        original.initializers.at(bias) +
        (weights * along_axis(shift, weights, inputs_axis)).sum(inputs_axis) *
            layer->attribute<float>("alpha", 1);
  return true;
}

}  // namespace

TensorSet plain_ends(const Graph& graph) {
  const Flow flow(graph);
  const TensorSet before = before_layers(graph);
  const auto is_end = [&](const Node& node) {
    return flow.follows_layer(node.outputs[0]) && !before.contains(node.outputs[0]) &&
           !is_weighted_layer(graph, node);
  };
  const auto any_in = [](const Names& names, const TensorSet& set) {
    return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
  };
  // What leads to decoding is not rounded for it either.
  TensorSet decoded;
  TensorSet floats;
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (!is_end(node) || (!decodes(node, graph, flow) && !any_in(node.outputs, decoded))) continue;
    decoded.insert(node.inputs.begin(), node.inputs.end());
    floats.insert(node.outputs.begin(), node.outputs.end());
  }
  TensorSet plain;
  for (const Node& node : graph.nodes) {
    if (!is_end(node) || floats.contains(node.outputs[0])) continue;
    (any_in(node.inputs, floats) ? floats : plain).insert(node.outputs.begin(), node.outputs.end());
  }
  return plain;
}

TensorSet inside_activations(const Graph& graph, bool only_gelu) {
  const Links links(graph);
  const Flow flow(graph);
  Names tensors;
  for (const Port& input : graph.inputs) tensors.push_back(input.name);
  for (const Node& node : graph.nodes)
    tensors.insert(tensors.end(), node.outputs.begin(), node.outputs.end());
  TensorSet inside;
  for (const std::string& tensor : tensors) {
    if (!flow.is_activation(tensor) || inside.contains(tensor)) continue;
    const std::optional<Curve> curve = litert::whole_activation(graph, links, tensor);
    if (!curve || (only_gelu && !litert::is_gelu(graph, *curve))) continue;
    for (const Node* node : curve->nodes) inside.insert(node->outputs[0]);
    inside.erase(curve->output());
  }
  return inside;
}

Names without_integer_kernel(const Graph& graph) {
  const TensorSet before = before_layers(graph);
  const TensorSet inside = inside_activations(graph);
  std::set<std::string> ops;
  for (const Node& node : graph.nodes) {
    const auto is_inside = [&](const std::string& name) { return inside.contains(name); };
    if (!before.contains(node.outputs[0]) || is_inside(node.outputs[0]) ||
        std::ranges::any_of(node.inputs, is_inside))
      continue;
    if (litert::runs_in_float(graph, node)) ops.insert(node.op);
  }
  return {ops.begin(), ops.end()};
}

Graph with_unit_norms(Graph graph) {
  const Graph original = graph;
  const Links links(original);
  Builder builder(graph);
  graph.nodes.clear();
  for (const Node& node : original.nodes) {
    const at::Tensor weights = original.constant(node, 1);
    if (node.op != "LayerNormalization" || node.outputs.size() > 1 ||
        node.integer("axis", -1) != -1 || !weights.defined() || weights.dim() != 1 ||
        (node.has_input(2) && !original.constant(node, 2).defined())) {
      graph.nodes.push_back(node);
      continue;
    }
    const std::string& name = node.outputs[0];
    const std::string mean = builder.node(
        "ReduceMean", name + "_mean", {node.inputs[0], builder.constant("axes", int_tensor({-1}))});
    const std::string unit =
        builder.node("LpNormalization", name + "_unit",
                     {builder.node("Sub", name + "_centred", {node.inputs[0], mean})});
    const at::Tensor gain = weights * std::sqrt(static_cast<double>(weights.numel()));
    if (!fold_into_reader(graph, original, links, node, gain)) {
      const std::string scaled =
          builder.node("Mul", name + "_scaled", {unit, builder.constant(node.inputs[1], gain)});
      if (node.has_input(2)) builder.node("Add", name + "_shifted", {scaled, node.inputs[2]});
    }
    graph.nodes.back().name = node.name;
    graph.nodes.back().outputs = node.outputs;
  }
  prune(graph);
  return graph;
}

Graph with_any_scales(const Graph& graph, const Precisions& precisions, QuantOptions options) {
  options.avoid_saturation = false;
  const Placement placement = place_quantizers(graph, options.target, precisions);
  std::vector<Scale> scales;
  for (const ScaleGroup& group : placement)
    scales.push_back(activation_scale({{-1, 1}}, group, options));
  return restore_output_names(insert_quantizers(graph, precisions, placement, scales, options),
                              graph.output_names());
}

}  // namespace bitflock
