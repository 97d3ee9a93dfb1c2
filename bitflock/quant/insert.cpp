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
    if (options_.target.activations == Target::Codes::shifted && scale.spec.low >= 0 &&
        group.observed.size() == 1)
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
      for (std::string& input : rewired.inputs) input = as_read_by(node, input);
      if (std::ranges::count(layers, &node) > 0) quantize_layer(node, rewired);
      graph_.nodes.push_back(std::move(rewired));
      for (const std::string& output : node.outputs) quantize_activation(output);
    }
    for (Port& output : graph_.outputs) {
      if (scales_.contains(output.name) &&
          (scales_.at(output.name).ends_model || options_.target.integer_only))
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

  [[nodiscard]] bool computes_in_float(const Node* node) const {
    if (node == nullptr) return true;
    const auto found = precisions_.nodes.find(node->outputs[0]);
    if (found != precisions_.nodes.end()) return found->second.computes_in_float();
    return has_trait(*node, kRectifier) && computes_in_float(links_.producer(node->inputs[0]));
  }

  std::string as_read_by(const Node& reader, const std::string& tensor) {
    if (added_biases_.contains(tensor)) return added_biases_.at(tensor);
    if (!quantized_.contains(tensor)) return tensor;
    if (!precisions_.nodes.contains(reader.outputs[0]) || !computes_in_float(&reader))
      return quantized_.at(tensor);
    // What is made in float need not be rounded for a node that takes floats.
    if (computes_in_float(links_.producer(tensor))) return tensor;
    const auto floating = [&](const Node* other) { return computes_in_float(other); };
    if (std::ranges::count_if(links_.readers(tensor), floating) == 1) return quantized_.at(tensor);
    // With a DequantizeLinear each, the nodes of a SiLU or GELU would not be fused.
    std::string& shared = copies_[tensor];
    if (shared.empty()) shared = copy_of(quantized_.at(tensor));
    return shared;
  }

  // A Sum of one tensor is the cheapest node that ONNX Runtime neither drops nor looks through.
  std::string copy_of(const std::string& tensor) {
    return options_.target.rewrites_around_codes ? builder_.node("Sum", tensor + "_copy", {tensor})
                                                 : tensor;
  }

  // Whether a runtime that carries quantizers past other nodes finds one on both sides of it.
  [[nodiscard]] bool lies_between_codes(const Node& layer, const Node& rewired) const {
    const Node* source = links_.producer(layer.inputs[0]);
    bool follows =
        quantized_.contains(layer.inputs[0]) && quantized_.at(layer.inputs[0]) == rewired.inputs[0];
    for (; !follows && source != nullptr && keeps_values(original_, *source);
         source = links_.producer(source->inputs[0]))
      follows = scales_.contains(source->inputs[0]);
    const Node* last = &layer;
    while (follows && !scales_.contains(last->outputs[0])) {
      const bool takes_bias = last->op == "MatMul";
      last = links_.sole_reader(last->outputs[0]);
      follows =
          last != nullptr && (keeps_values(original_, *last) || has_trait(*last, kRectifier) ||
                              (takes_bias && last->op == "Add"));
    }
    return follows;
  }

  // ONNX Runtime makes a Gemm of a MatMul and its Add, and runs that in float if the bias is.
  [[nodiscard]] std::string bias_of(const Node& layer) const {
    if (layer.op == "MatMul" && options_.target.rewrites_around_codes)
      return own_bias(layer, original_, links_);
    return original_.constant(layer, 2).defined() ? layer.inputs[2] : "";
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
    const at::Tensor bias =
        bias_of(layer).empty() ? at::Tensor() : original_.initializers.at(bias_of(layer));
    if (!bias.defined() || bias.dim() != 1 || !scales_.contains(layer.inputs[0]) ||
        computes_in_float(&layer))
      return at::scalar_tensor(0);
    const ActivationScale& input = input_scale(layer);
    const double most = input.spec.bits() > 8 ? 0x1p30 : options_.target.most_bias_steps;
    return bias.abs() / (graph_.initializers.at(input.name) * most);
  }

  void quantize_layer(const Node& layer, Node& rewired) {
    const Precision precision = precisions_.nodes.at(layer.outputs[0]);
    const bool in_float = precision.computes_in_float();
    if (in_float && lies_between_codes(layer, rewired))
      rewired.inputs[0] = copy_of(rewired.inputs[0]);
    if (precision.is_float()) return;
    if (!in_float && layer_scales_.contains(layer.inputs[0]))
      rewired.inputs[0] = narrowed(layer.inputs[0]);
    const std::string& name = layer.inputs[1];
    const std::int64_t axis = output_axis(layer, original_.constant(layer, 1));
    std::string flag = in_float ? kAsFloat : "";
    if (!in_float && precisions_.products &&
        is_pointwise(layer, original_.constant(layer, 1).sizes()) &&
        !scales_.contains(after_activation(links_, layer.outputs[0])))
      flag = kAsProduct;
    // Layers that share weights share their quantizer, so that training keeps the tie.
    auto& [scale, quantized] = weights_[{name, axis, precision.weights, flag}];
    if (scale.empty()) {
      at::Tensor least = least_scale(layer);
      for (const Node* other : links_.readers(name)) {
        if (other != &layer) least = least.maximum(least_scale(*other).max());
      }
      at::Tensor& weights = graph_.initializers.at(name);
      if (options_.constrain_weights == true) weights = constrained(weights);
      QuantOptions own = options_;
      own.avoid_saturation &= !in_float;
      const Scale chosen = weight_scale(layer, weights, precision.weights, least, own);
      scale = builder_.constant(name + "_s", chosen.step);
      Attributes attributes = chosen.spec.attributes();
      if (!flag.empty()) attributes[flag] = std::int64_t{1};
      quantized = builder_.node(kQuantizer, name + "_d", {name, scale}, attributes);
    }
    rewired.inputs[1] = quantized;

    const std::string bias = bias_of(layer);
    if (in_float || bias.empty()) return;
    const ActivationScale& input = input_scale(layer);
    const std::int64_t filters = original_.constant(layer, 1).size(axis) *
                                 (has_own_filters(layer) ? 1 : layer.integer("group", 1));
    if (original_.initializers.at(bias).sizes() != Ints{filters} || input.spec.bits() > 8) return;
    // A float bias is rounded too, since ONNX Runtime would do that behind our back.
    (layer.has_input(2) ? rewired.inputs[2] : added_biases_[bias]) = builder_.node(
        kBiasQuantizer, bias + "_d", {bias, input.name, scale},
        options_.target.float_bias ? Attributes{{kAsFloat, std::int64_t{1}}} : Attributes{});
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
  std::map<std::string, std::string> copies_;
  std::map<std::string, std::string> added_biases_;
  std::map<std::tuple<std::string, std::int64_t, int, std::string>,
           std::pair<std::string, std::string>>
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
    } else if (has_trait(node, kFakeQuantizes) || (node.op == "Sum" && node.inputs.size() == 1)) {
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
