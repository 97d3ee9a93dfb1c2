#include "bitflock/exec/fusion.h"

#include <c10/util/accumulate.h>

#include <set>

#include <ATen/ops/zeros.h>
#include <algorithm>
#include "bitflock/exec/coding_ops.h"
#include "bitflock/exec/float_conv.h"
#include "bitflock/exec/float_norm.h"
#include "bitflock/exec/gdn.h"
#include "bitflock/exec/integer/steps.h"
#include "bitflock/exec/transposed_conv.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/flow.h"
#include "bitflock/graph/layers.h"
#include "bitflock/kernels/max_pool.h"

namespace bitflock {
namespace {

class Fuser {
 public:
  Fuser(const Graph& graph, const Runtime& runtime)
      : graph_(graph), runtime_(runtime), links_(graph), flow_(graph) {}

  /// The integer step that starts at this node, or null. Later nodes may become part of it.
  std::unique_ptr<const Step> fuse_integer(const Node& node) {
    if (quantizes_activation(&node)) return quantize_step(renamed(node), encoding_of(node));
    if (quantizes_weights(&node)) return quantize_weights_step(renamed(node));
    const Node* source = node.has_input(0) ? links_.producer(node.inputs[0]) : nullptr;
    const std::optional<Tail> tail = tail_after(node);
    if (!quantizes_activation(source)) return nullptr;
    if (multiplies(node) && (node.op != "Conv" || !tail))
      return fuse_product(node, renamed(node), *source, nullptr);
    if (!tail) return nullptr;
    Node fused = renamed(node);
    fused.outputs = tail->quantizer->outputs;
    std::unique_ptr<const Step> step = fuse_layer(node, std::move(fused), *source, *tail);
    if (step) absorbed_.insert({tail->activation, tail->quantizer});
    return step;
  }

  /// Likewise, for a float Conv.
  std::unique_ptr<const Step> fuse_float(const Node& node, bool for_training) {
    if (!node.is_any_of({"Conv", "ConvTranspose"}) || graph_.constant(node, 0).defined())
      return nullptr;
    const at::Tensor weights = node.has_input(1) ? shaped_like(node.inputs[1]) : at::Tensor();
    if (!weights.defined() || weights.dim() != 4 || weights.scalar_type() != at::kFloat ||
        weights.numel() == 0 || (node.has_input(2) && !shaped_like(node.inputs[2]).defined())) {
      return nullptr;
    }
    if (node.op == "ConvTranspose")
      return suits_transposed_conv(node, weights.sizes(), runtime_)
                 ? transposed_conv_step(node, runtime_)
                 : nullptr;
    if (!suits_float_conv(node, weights.sizes(), runtime_, for_training)) return nullptr;
    const Node* next = links_.sole_reader(node.outputs[0]);
    const std::optional<Bounds> bounds = for_training ? std::nullopt : bounds_of(graph_, next);
    Node fused = node;
    fused.name = node.label();
    if (bounds) fused.outputs = (*absorbed_.insert(next).first)->outputs;
    return float_conv_step(std::move(fused), bounds.value_or(Bounds{}), runtime_);
  }

  /// Likewise, for x / sqrt(a 1x1 layer of x * x), or x times that root.
  std::unique_ptr<const Step> fuse_gdn(const Node& node) {
    if (node.op != "Mul" || !runtime_.device.is_cpu() || node.inputs.size() != 2 ||
        node.inputs[0] != node.inputs[1])
      return nullptr;
    const Node* layer = links_.sole_reader(node.outputs[0]);
    if (layer == nullptr || layer->op != "Conv" || !layer->has_input(2) ||
        !layer->attributes.empty() || flow_.varies(layer->inputs[1]) ||
        flow_.varies(layer->inputs[2]))
      return nullptr;
    const Node* root = links_.sole_reader(layer->outputs[0]);
    const Node* last =
        root != nullptr && root->op == "Sqrt" ? links_.sole_reader(root->outputs[0]) : nullptr;
    const at::Tensor gamma = shaped_like(layer->inputs[1]);
    if (last == nullptr || !last->is_any_of({"Div", "Mul"}) || last->inputs[0] != node.inputs[0] ||
        !gamma.defined() || gamma.scalar_type() != at::kFloat || gamma.dim() != 4 ||
        gamma.sizes() != Ints{gamma.size(0), gamma.size(0), 1, 1})
      return nullptr;
    absorbed_.insert({layer, root, last});
    return gdn_step({"GDN",
                     layer->label(),
                     {node.inputs[0], layer->inputs[1], layer->inputs[2]},
                     last->outputs},
                    last->op == "Mul", runtime_);
  }

  /// Likewise, for batch normalization in float training.
  std::unique_ptr<const Step> fuse_norm(const Node& node) {
    if (node.op != kLiveBatchNorm || node.has_input(5) || !runtime_.device.is_cpu()) return nullptr;
    const Node* next = links_.sole_reader(node.outputs[0]);
    const std::optional<Bounds> bounds = bounds_of(graph_, next);
    std::optional<kernels::Rectifier> rectifier;
    if (bounds && std::isfinite(bounds->floor)) rectifier = {bounds->floor, 0, bounds->ceiling};
    if (next != nullptr && next->op == "LeakyRelu")
      rectifier = {.slope = next->attribute<float>("alpha", 0.01F)};
    Node fused = node;
    fused.name = node.label();
    if (rectifier) fused.outputs[0] = (*absorbed_.insert(next).first)->outputs[0];
    return live_norm_step(std::move(fused), rectifier.value_or(kernels::Rectifier{}), runtime_);
  }

  [[nodiscard]] bool absorbed(const Node& node) const { return absorbed_.contains(&node); }

 private:
  struct Tail {
    const Node* activation;  // may be null
    const Node* quantizer;
    Encoding encoding;
  };

  static Node renamed(Node node) {
    node.name = node.label();
    node.op = node.op == kQuantizer ? "Quantize" : "Integer" + node.op;
    return node;
  }

  // Signed codes are carried as unsigned ones around a higher zero point.
  [[nodiscard]] Encoding encoding_of(const Node& quantizer) const {
    const QuantizerSpec spec = QuantizerSpec::of(quantizer);
    const std::int64_t shift = spec.low < 0 ? 128 : 0;
    return {.spec = {spec.low + shift, spec.high + shift, spec.zero_point + shift},
            .gradient_type = runtime_.gradient_type()};
  }

  [[nodiscard]] bool quantizes_activation(const Node* node) const {
    if (node == nullptr || node->op != kQuantizer) return false;
    const at::Tensor scale = graph_.constant(*node, 1);
    return QuantizerSpec::of(*node).bits() <= 8 && scale.defined() && scale.numel() == 1 &&
           flow_.varies(node->inputs[0]);
  }

  // A tensor of the shape and type of these weights: an initializer, or what training makes from
  // one by gains, bounds or a look-up. Else undefined.
  [[nodiscard]] at::Tensor shaped_like(const std::string& weights, int depth = 0) const {
    constexpr int kLongestChain = 100;  // a file's own may be long enough to fill the stack
    if (graph_.initializers.contains(weights)) return graph_.initializers.at(weights);
    const Node* node = links_.producer(weights);
    if (node == nullptr || depth == kLongestChain || flow_.varies(weights) ||
        !node->is_any_of({"Gather", "Max", "Mul", "Reshape", "Sub", "Transpose", kLowerBound}))
      return {};
    at::Tensor source = shaped_like(node->inputs[0], depth + 1);
    if (!source.defined() || node->is_any_of({"Max", "Mul", "Sub", kLowerBound})) return source;
    if (node->op == "Gather") return source.flatten();  // only its type counts
    const Ints sizes = node->op == "Reshape" ? to_ints(graph_.constant(*node, 1))
                                             : node->attribute<Ints>("perm", Ints{});
    if (node->op == "Transpose")
      return std::ssize(sizes) == source.dim() ? source.permute(sizes) : at::Tensor();
    return !sizes.empty() && std::ranges::min(sizes) > 0
               ? at::zeros({}, source.options()).expand(sizes)
               : at::Tensor();
  }

  [[nodiscard]] bool quantizes_weights(const Node* node) const {
    if (node == nullptr || node->op != kQuantizer) return false;
    const QuantizerSpec spec = QuantizerSpec::of(*node);
    const at::Tensor weights = shaped_like(node->inputs[0]);
    return spec.code_type() == at::kChar && spec.zero_point == 0 && weights.defined() &&
           (spec.axis == 0 || (spec.axis == 1 && weights.dim() == 2)) &&
           weights.scalar_type() == at::kFloat && weights.dim() > 1 && weights.numel() > 0 &&
           graph_.constant(*node, 1).defined();
  }

  [[nodiscard]] std::optional<Tail> tail_after(const Node& node) const {
    const Node* next = links_.sole_reader(node.outputs[0]);
    const std::optional<Bounds> bounds = bounds_of(graph_, next);
    const Node* quantizer = bounds ? links_.sole_reader(next->outputs[0]) : next;
    if (!quantizes_activation(quantizer)) return std::nullopt;
    Tail tail{bounds ? next : nullptr, quantizer, encoding_of(*quantizer)};
    tail.encoding.bounds = bounds.value_or(Bounds{});
    return tail;
  }

  [[nodiscard]] std::unique_ptr<const Step> fuse_product(const Node& node, Node fused,
                                                         const Node& source,
                                                         const Tail* tail) const {
    const Node* quantizer = node.has_input(1) ? links_.producer(node.inputs[1]) : nullptr;
    if (!quantizes_weights(quantizer) || node.op == "ConvTranspose") return nullptr;
    const at::Tensor weights = shaped_like(quantizer->inputs[0]);
    const std::int64_t axis = output_axis(node, weights);
    const bool by_filter =
        QuantizerSpec::of(*quantizer).axis == axis || graph_.constant(*quantizer, 1).numel() == 1;
    if (weights.dim() != (node.op == "Conv" ? 4 : 2) || !by_filter) return nullptr;
    if (node.has_input(2)) {
      const Node* rounding = links_.producer(node.inputs[2]);
      const at::Tensor bias = rounding != nullptr && rounding->op == kBiasQuantizer
                                  ? graph_.constant(*rounding, 0)
                                  : graph_.constant(node, 2);
      if (!bias.defined() || bias.sizes() != Ints{weights.size(axis)}) return nullptr;
    }
    fused.inputs.resize(3);
    fused.inputs.insert(fused.inputs.end(), {source.inputs[1], quantizer->inputs[1]});
    if (tail != nullptr) fused.inputs.push_back(tail->quantizer->inputs[1]);
    if (node.op == "Conv")
      return conv_step(std::move(fused),
                       tail != nullptr ? std::optional(tail->encoding) : std::nullopt, runtime_);
    const bool plain = node.integer("transA", 0) == 0 && node.attribute<float>("alpha", 1) == 1 &&
                       node.attribute<float>("beta", 1) == 1;
    // Longer rows could overflow the 32-bit sums.
    constexpr std::int64_t kLongestRow = 1 << 16;
    return plain && weights.size(1 - axis) <= kLongestRow ? matrix_step(fused, axis, runtime_)
                                                          : nullptr;
  }

  [[nodiscard]] std::unique_ptr<const Step> fuse_layer(const Node& node, Node fused,
                                                       const Node& source, const Tail& tail) const {
    const std::string& output_scale = tail.quantizer->inputs[1];
    if (node.op == "Conv") return fuse_product(node, std::move(fused), source, &tail);
    if (node.op == "MaxPool") {
      const bool keeps_codes = tail.activation == nullptr && output_scale == source.inputs[1] &&
                               encoding_of(source).spec == tail.encoding.spec;
      const auto kernel = node.attribute<Ints>("kernel_shape");
      return keeps_codes && kernel.size() == 2 &&
                     c10::multiply_integers(kernel) <= kernels::kMostPoolTaps
                 ? max_pool_step(std::move(fused))
                 : nullptr;
    }
    fused.inputs.push_back(output_scale);
    if (node.op == "Add" && node.inputs.size() == 2 &&
        quantizes_activation(links_.producer(node.inputs[1]))) {
      return add_step(std::move(fused), tail.encoding);
    }
    if (node.op == "GlobalAveragePool") return global_average_step(std::move(fused), tail.encoding);
    return nullptr;
  }

  const Graph& graph_;
  const Runtime& runtime_;
  Links links_;
  Flow flow_;
  std::set<const Node*> absorbed_;
};

}  // namespace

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

Steps plan_steps(const Graph& graph, const Runtime& runtime, bool for_training) {
  // A GPU's forward pass has the gradients' format, and scores need the exact one.
  Runtime fused_in = runtime;
  if (!runtime.device.is_cpu() && !for_training) fused_in.gradients = Gradients::float32;
  Fuser fuser(graph, fused_in);
  Steps steps;
  for (const Node& node : graph.nodes) {
    if (fuser.absorbed(node)) continue;
    std::unique_ptr<const Step> fused = runtime.integer ? fuser.fuse_integer(node) : nullptr;
    if (!fused) fused = fuser.fuse_float(node, for_training);
    if (!fused) fused = fuser.fuse_norm(node);
    if (!fused) fused = fuser.fuse_gdn(node);
    steps.push_back(fused ? std::move(fused) : plain_step(node, runtime));
  }
  return steps;
}

}  // namespace bitflock
