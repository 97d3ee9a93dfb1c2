#include "bitflock/quant/placement.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

namespace bitflock {
namespace {

using TensorSet = std::set<std::string>;

bool is_any_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::find(ops, node.op) != ops.end();
}

bool has_integer_form(const Node& node) {
  return is_any_of(node, {"Add", "AveragePool", "Concat", "GlobalAveragePool", "Mul"});
}

bool keeps_values(const Graph& graph, const Node& node) {
  if (node.op == "Pad") {
    const at::Tensor fill = graph.constant(node, 2);
    return !node.has_input(2) || (fill.defined() && fill.item<double>() == 0);
  }
  return is_any_of(node, {"Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze",
                          "Transpose", "Unsqueeze"});
}

// The tensors whose values, and not just whose shapes, come from the input.
TensorSet activations_of(const Graph& graph) {
  TensorSet activations;
  for (const Port& input : graph.inputs) activations.insert(input.name);
  for (const Node& node : graph.nodes) {
    constexpr std::int64_t kOnnxFloat = 1;
    if (node.op == "Shape" || (node.op == "Cast" && node.integer("to", 0) != kOnnxFloat)) continue;
    if (std::ranges::any_of(node.inputs,
                            [&](const auto& input) { return activations.contains(input); })) {
      activations.insert(node.outputs[0]);
    }
  }
  return activations;
}

// The activations whose values reach a weighted layer.
TensorSet before_layers(const Graph& graph, const TensorSet& activations) {
  TensorSet before;
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (!is_weighted_layer(graph, node) && !before.contains(node.outputs[0])) continue;
    for (const std::string& input : node.inputs) {
      if (activations.contains(input)) before.insert(input);
    }
  }
  return before;
}

const std::string& after_activation(const Links& links, const std::string& tensor) {
  const Node* next = links.sole_reader(tensor);
  return next != nullptr && is_any_of(*next, {"Relu", "Clip"}) ? next->outputs[0] : tensor;
}

}  // namespace

bool is_weighted_layer(const Graph& graph, const Node& node) {
  if (!is_any_of(node, {"Conv", "Gemm", "MatMul"})) return false;
  const at::Tensor weights = graph.constant(node, 1);
  return weights.defined() && weights.scalar_type() == at::kFloat &&
         (node.op == "Conv" || weights.dim() == 2);
}

std::int64_t output_axis(const Node& layer, const at::Tensor& weights) {
  return layer.op == "Conv" || layer.integer("transB", 0) != 0 ? 0 : weights.dim() - 1;
}

Placement place_quantizers(const Graph& graph) {
  const Links links(graph);
  const TensorSet activations = activations_of(graph);
  const TensorSet before = before_layers(graph, activations);
  const auto is_activation = [&](const std::string& name) { return activations.contains(name); };

  TensorSet quantized;
  for (const Node& node : graph.nodes) {
    const bool feeds_layer = before.contains(node.outputs[0]);
    if (is_weighted_layer(graph, node) && is_activation(node.inputs[0])) {
      quantized.insert(node.inputs[0]);
    } else if (feeds_layer && has_integer_form(node) &&
               std::ranges::all_of(node.inputs, is_activation)) {
      quantized.insert(node.inputs.begin(), node.inputs.end());
    } else {
      if (feeds_layer && node.op == "MaxPool" && quantized.contains(node.inputs[0]))
        quantized.insert(node.outputs[0]);
      continue;
    }
    if (feeds_layer) quantized.insert(after_activation(links, node.outputs[0]));
  }

  Placement placement;
  for (const std::string& tensor : quantized) {
    std::string& owner = placement[tensor] = tensor;
    for (const Node* node = links.producer(tensor); node != nullptr && keeps_values(graph, *node);
         node = links.producer(node->inputs[0])) {
      if (quantized.contains(node->inputs[0])) owner = node->inputs[0];
    }
  }
  return placement;
}

float largest_scale(const Graph& graph, const Links& links, const std::string& tensor,
                    std::int64_t zero_point) {
  float largest = std::numeric_limits<float>::max();
  const Node* clip = links.producer(tensor);
  if (clip == nullptr || clip->op != "Clip") return largest;
  for (const auto& [input, steps] : {std::pair{1, -zero_point}, std::pair{2, 255 - zero_point}}) {
    const at::Tensor bound = graph.constant(*clip, input);
    if (!bound.defined() || steps == 0) continue;
    // A hair less, so that the quantizer and not the Clip is what clips, however floats round.
    const float scale = bound.item<float>() / static_cast<float>(steps) * (1 - 0x1p-22F);
    if (scale > 0) largest = std::min(largest, scale);
  }
  return largest;
}

}  // namespace bitflock
