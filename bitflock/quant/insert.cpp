#include "bitflock/quant/insert.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/exec/layers.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

class Inserter {
 public:
  Inserter(Graph& graph, const Precisions& precisions, const QuantOptions& options)
      : original_(graph),
        links_(original_),
        graph_(graph),
        builder_(graph),
        precisions_(precisions),
        options_(options) {}

  void add_scale(const ScaleGroup& group, Scale scale) {
    if (options_.target.activations == Target::Codes::shifted && group.observed.size() == 1)
      scale.step =
          scale.step.clamp_max(largest_scale(original_, links_, group.observed[0], scale.spec));
    const std::string name = builder_.constant(group.tensors.front() + "_s", scale.step);
    for (const std::string& tensor : group.tensors)
      (group.for_layers ? layer_scales_ : scales_)[tensor] = {name, scale.spec, group.ends_model};
  }

  void run() {
    graph_.nodes.clear();
    for (const Port& input : graph_.inputs) quantize_activation(input.name);
    const std::vector<const Node*> layers = quantizable_layers(original_);
    for (const Node& node : original_.nodes) {
      Node rewired = node;
      for (std::string& input : rewired.inputs) {
        if (quantized_.contains(input)) input = quantized_[input];
      }
      if (std::ranges::count(layers, &node) > 0) quantize_layer(node, rewired);
      graph_.nodes.push_back(std::move(rewired));
      for (const std::string& output : node.outputs) quantize_activation(output);
    }
    for (Port& output : graph_.outputs) {
      if (scales_.contains(output.name) && scales_.at(output.name).ends_model)
        output.name = quantized_.at(output.name);
    }
  }

 private:
  struct ActivationScale {
    std::string name;
    QuantizerSpec spec;
    bool ends_model;
  };

  void quantize_activation(const std::string& tensor) {
    if (!scales_.contains(tensor)) return;
    const ActivationScale& scale = scales_.at(tensor);
    quantized_[tensor] =
        builder_.node(kQuantizer, tensor + "_d", {tensor, scale.name}, scale.spec.attributes());
  }

  [[nodiscard]] const ActivationScale& input_scale(const Node& layer) const {
    return (layer_scales_.contains(layer.inputs[0]) ? layer_scales_ : scales_).at(layer.inputs[0]);
  }

  std::string narrowed(const std::string& tensor) {
    const ActivationScale& scale = layer_scales_.at(tensor);
    std::string& name = narrowed_[tensor];
    if (name.empty())
      name = builder_.node(kQuantizer, tensor + "_n", {quantized_.at(tensor), scale.name},
                           scale.spec.attributes());
    return name;
  }

  // The weights' scale at which the layer's bias just fits.
  [[nodiscard]] at::Tensor least_scale(const Node& layer) const {
    const at::Tensor bias = original_.constant(layer, 2);
    if (!bias.defined() || bias.dim() != 1 || !scales_.contains(layer.inputs[0]))
      return at::scalar_tensor(0);
    const ActivationScale& input = input_scale(layer);
    const double most = input.spec.bits() > 8 ? 0x1p30 : options_.target.most_bias_steps;
    return bias.abs() / (graph_.initializers.at(input.name) * most);
  }

  void quantize_layer(const Node& layer, Node& rewired) {
    const Precision precision = precisions_.nodes.at(layer.outputs[0]);
    if (precision.is_float()) return;
    if (layer_scales_.contains(layer.inputs[0])) rewired.inputs[0] = narrowed(layer.inputs[0]);
    const std::string& name = layer.inputs[1];
    const std::int64_t axis = output_axis(layer, original_.constant(layer, 1));
    // Layers that share weights share their quantizer, so that training keeps the tie.
    auto& [scale, quantized] = weights_[{name, axis, precision.weights}];
    if (scale.empty()) {
      at::Tensor least = least_scale(layer);
      for (const Node* other : links_.readers(name)) {
        if (other != &layer) least = least.maximum(least_scale(*other).max());
      }
      at::Tensor& weights = graph_.initializers.at(name);
      if (options_.constrain_weights == true) weights = constrained(weights);
      const Scale chosen = weight_scale(layer, weights, precision.weights, least, options_);
      scale = builder_.constant(name + "_s", chosen.step);
      quantized = builder_.node(kQuantizer, name + "_d", {name, scale}, chosen.spec.attributes());
    }
    rewired.inputs[1] = quantized;

    const at::Tensor bias = original_.constant(layer, 2);
    const ActivationScale& input = input_scale(layer);
    const std::int64_t filters = original_.constant(layer, 1).size(axis) *
                                 (has_own_filters(layer) ? 1 : layer.integer("group", 1));
    if (!bias.defined() || bias.sizes() != Ints{filters} || input.spec.bits() > 8) return;
    // A float bias is rounded too, since ONNX Runtime would do that behind our back.
    rewired.inputs[2] = builder_.node(
        kBiasQuantizer, layer.inputs[2] + "_d", {layer.inputs[2], input.name, scale},
        options_.target.float_bias ? Attributes{{"as_float", std::int64_t{1}}} : Attributes{});
  }

  const Graph original_;
  const Links links_;
  Graph& graph_;
  Builder builder_;
  const Precisions& precisions_;
  const QuantOptions& options_;
  std::map<std::string, ActivationScale> scales_;
  std::map<std::string, ActivationScale> layer_scales_;
  std::map<std::string, std::string> quantized_;
  std::map<std::string, std::string> narrowed_;
  std::map<std::tuple<std::string, std::int64_t, int>, std::pair<std::string, std::string>>
      weights_;
};

// Other tools drop a Relu or Clip, and leave its work to the quantizer that follows.
bool may_hide_activation(const Node& quantizer, const Links& links) {
  const QuantizerSpec spec = QuantizerSpec::of(quantizer);
  const Node* source = links.producer(quantizer.inputs[0]);
  return spec.zero_point == spec.low && source != nullptr &&
         has_trait(*source, kMultiplies | kNormalizesChannels | kBinary);
}

}  // namespace

Graph insert_quantizers(Graph graph, const Precisions& precisions, const Placement& placement,
                        const std::vector<Scale>& scales, const QuantOptions& options) {
  Inserter inserter(graph, precisions, options);
  for (std::size_t i = 0; i < placement.size(); ++i) inserter.add_scale(placement[i], scales[i]);
  inserter.run();
  return graph;
}

Graph restore_output_names(Graph graph, const Names& names) {
  Builder builder(graph);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (graph.outputs[i].name == names[i]) continue;
    rename_tensor(graph, names[i], builder.fresh_name(names[i] + "_float"));
    rename_tensor(graph, std::exchange(graph.outputs[i].name, names[i]), names[i]);
  }
  return graph;
}

Graph remove_quantizers(Graph graph) {
  const Graph quantized = graph;
  const Links links(quantized);
  const Names outputs = graph.output_names();
  Builder builder(graph);
  std::map<std::string, std::string> passed_on;
  for (Node& node : builder.take_nodes()) {
    const bool clips = node.op == kQuantizer && may_hide_activation(node, links);
    for (std::string& input : node.inputs) {
      if (passed_on.contains(input)) input = passed_on[input];
    }
    if (clips) {
      const QuantizerSpec spec = QuantizerSpec::of(node);
      const std::string ceiling = builder.constant(
          "ceiling", graph.constant(node, 1).max() * (spec.high - spec.zero_point));
      node = {"Clip",
              node.name,
              {node.inputs[0], builder.constant("floor", at::scalar_tensor(0)), ceiling},
              node.outputs};
    } else if (has_trait(node, kFakeQuantizes)) {
      if (std::ranges::count(outputs, node.outputs[0]) == 0) {
        passed_on[node.outputs[0]] = node.inputs[0];
        continue;
      }
      node = {"Identity", node.name, {node.inputs[0]}, node.outputs};
    }
    graph.nodes.push_back(std::move(node));
  }
  prune(graph);
  return graph;
}

const Node* quantizer_of(const Links& links, const std::string& tensor) {
  const auto& readers = links.readers(tensor);
  const auto found = std::ranges::find(readers, kQuantizer, &Node::op);
  return found == readers.end() ? nullptr : *found;
}

}  // namespace bitflock
