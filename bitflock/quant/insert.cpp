#include "bitflock/quant/insert.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/saturation.h"

namespace bitflock {
namespace {

// The product of two scales, which is a bias's step, is then still a normal float.
constexpr float kSmallestScale = 0x1p-50F;
// A bias of this many steps converts to float and back exactly, and has room to grow in training.
constexpr double kMostBiasSteps = 0x1p22;
constexpr int kLargestWeight = 127;

struct ActivationScale {
  std::string name;
  QuantizerSpec spec;
};

class Inserter {
 public:
  Inserter(Graph& graph, const Placement& placement, WeightOptions options)
      : original_(graph),
        links_(original_),
        graph_(graph),
        builder_(graph),
        placement_(placement),
        options_(options) {}

  void run(const Ranges& ranges) {
    graph_.nodes.clear();
    for (const auto& [tensor, range] : ranges) add_scale(tensor, range);
    for (const Port& input : graph_.inputs) quantize_activation(input.name);
    for (const Node& node : original_.nodes) {
      Node rewired = node;
      for (std::string& input : rewired.inputs) {
        if (quantized_.contains(input)) input = quantized_[input];
      }
      if (is_weighted_layer(original_, node) && placement_.contains(node.inputs[0]))
        quantize_layer(node, rewired);
      graph_.nodes.push_back(std::move(rewired));
      quantize_activation(node.outputs[0]);
    }
  }

 private:
  void add_scale(const std::string& tensor, Extent range) {
    const double width = static_cast<double>(range.max) - range.min;
    // A tensor that was always zero gets the range 0 to 1.
    const double step = width > 0 ? std::max<double>(width / 255, kSmallestScale) : 1.0 / 255;
    const QuantizerSpec spec{.zero_point = std::llround(-range.min / step)};
    const float scale = std::min(static_cast<float>(step),
                                 largest_scale(original_, links_, tensor, spec.zero_point));
    scales_[tensor] = {builder_.constant(tensor + "_s", at::scalar_tensor(scale)), spec};
  }

  void quantize_activation(const std::string& tensor) {
    if (!placement_.contains(tensor)) return;
    const ActivationScale& scale = scales_.at(placement_.at(tensor));
    quantized_[tensor] =
        builder_.node(kQuantizer, tensor + "_d", {tensor, scale.name}, scale.spec.attributes());
  }

  [[nodiscard]] at::Tensor weight_scale(const Node& layer, const at::Tensor& weights,
                                        std::int64_t axis) const {
    const at::Tensor largest = weights.movedim(axis, 0).flatten(1).abs().amax(1);
    if (!largest.isfinite().all().item<bool>())
      throw InputError("the model has weights that are infinite or NaN");
    // A dead filter's scale stays within sight of its layer's, which keeps its sums in range.
    const auto floor = largest.max().item<float>() * 0x1p-16F;
    at::Tensor scale = (largest.clamp_min(floor) / kLargestWeight).clamp_min(kSmallestScale);
    if (options_.avoid_saturation && can_saturate(layer, weights))
      scale = scale.maximum(smallest_safe_scales(weights, axis));
    return options_.per_channel && scale.numel() > 1 ? scale : scale.max();
  }

  void quantize_layer(const Node& layer, Node& rewired) {
    const std::string& weights_name = layer.inputs[1];
    const at::Tensor weights = original_.constant(layer, 1);
    const QuantizerSpec spec{-kLargestWeight, kLargestWeight, 0, output_axis(layer, weights)};
    // Layers that share weights share their quantizer, so that training keeps the tie.
    auto& [scale, quantized] = weights_[{weights_name, spec.axis}];
    if (scale.empty()) {
      scale = builder_.constant(weights_name + "_s", weight_scale(layer, weights, spec.axis));
      quantized =
          builder_.node(kQuantizer, weights_name + "_d", {weights_name, scale}, spec.attributes());
    }
    rewired.inputs[1] = quantized;

    const at::Tensor bias = original_.constant(layer, 2);
    if (!bias.defined() || bias.sizes() != at::IntArrayRef{weights.size(spec.axis)}) return;
    const std::string& input_scale = scales_.at(placement_.at(layer.inputs[0])).name;
    at::Tensor& step = graph_.initializers.at(scale);
    const at::Tensor needed = bias.abs() / (graph_.initializers.at(input_scale) * kMostBiasSteps);
    step = step.maximum(step.dim() > 0 ? needed : needed.max());
    rewired.inputs[2] = builder_.node(kBiasQuantizer, layer.inputs[2] + "_d",
                                      {layer.inputs[2], input_scale, scale});
  }

  const Graph original_;
  const Links links_;
  Graph& graph_;
  Builder builder_;
  const Placement& placement_;
  WeightOptions options_;
  std::map<std::string, ActivationScale> scales_;
  std::map<std::string, std::string> quantized_;
  std::map<std::pair<std::string, std::int64_t>, std::pair<std::string, std::string>> weights_;
};

}  // namespace

Graph insert_quantizers(Graph graph, const Placement& placement, const Ranges& ranges,
                        WeightOptions options) {
  Inserter(graph, placement, options).run(ranges);
  return graph;
}

Graph remove_quantizers(Graph graph) {
  for (Node& node : graph.nodes) {
    if (node.op == kQuantizer || node.op == kBiasQuantizer)
      node = {"Identity", node.name, {node.inputs[0]}, node.outputs};
  }
  return fold_constants(std::move(graph));
}

}  // namespace bitflock
