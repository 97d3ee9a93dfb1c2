#include <ATen/TensorOperators.h>

#include <algorithm>

#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/nibbles.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

// What a DequantizeLinear reads, behind any Cast and Clip of the codes.
struct Codes {
  std::string origin;
  std::int64_t low = INT64_MIN;
  std::int64_t high = INT64_MAX;

  [[nodiscard]] QuantizerSpec within(QuantizerSpec spec) const {
    return {std::max(low, spec.low), std::min(high, spec.high)};
  }
};

class Thawer {
 public:
  explicit Thawer(Graph& graph) : frozen_(graph), links_(frozen_), graph_(graph), builder_(graph) {}

  void run() {
    graph_.nodes.clear();
    for (const Node& node : frozen_.nodes) {
      Node thawed = node;
      if (node.op == "DequantizeLinear") thawed = quantizer_for(node).value_or(node);
      if (node.op == "Transpose") thawed = transposed_weights(node).value_or(node);
      if (multiplies(node) && thawed.has_input(2)) thaw_bias(node, thawed.inputs[2]);
      for (std::size_t i = 0; node.op == "Add" && node.inputs.size() == 2 && i < 2; ++i) {
        const Node* layer = links_.producer(node.inputs[i]);
        if (layer != nullptr && layer->op == "MatMul") thaw_bias(*layer, thawed.inputs[1 - i]);
      }
      if (thawed.op == kQuantizer) quantizers_[thawed.outputs[0]] = thawed;
      graph_.nodes.push_back(std::move(thawed));
    }
  }

 private:
  // The node's one zero point, if it has constant, positive scales and no other.
  [[nodiscard]] std::optional<std::int64_t> zero_point_of(const Node& node) const {
    const at::Tensor scale = frozen_.constant(node, 1);
    if (!scale.defined() || scale.scalar_type() != at::kFloat || scale.dim() > 1 ||
        !(scale > 0).all().item<bool>() || node.integer("block_size", 0) != 0) {
      return std::nullopt;
    }
    if (!node.has_input(2)) return 0;
    const Ints zeros = to_ints(computable(frozen_.constant(node, 2)));
    if (zeros.empty() || zeros != Ints(zeros.size(), zeros[0])) return std::nullopt;
    return zeros[0];
  }

  [[nodiscard]] Codes codes_of(const Node& dequantize) const {
    Codes codes{dequantize.inputs[0]};
    for (const Node* node = links_.producer(codes.origin);
         node != nullptr && node->is_any_of({"Cast", "Clip"});
         node = links_.producer(codes.origin)) {
      if (node->op == "Clip") {
        const Ints low = to_ints(frozen_.constant(*node, 1));
        const Ints high = to_ints(frozen_.constant(*node, 2));
        if (low.size() != 1 || high.size() != 1) break;
        codes.low = std::max(codes.low, low[0]);
        codes.high = std::min(codes.high, high[0]);
      }
      codes.origin = node->inputs[0];
    }
    return codes;
  }

  std::string real_values(const Node& dequantize, std::string base) {
    const Tensors inputs = {frozen_.initializers.at(base), frozen_.constant(dequantize, 1),
                            frozen_.constant(dequantize, 2)};
    if (const std::size_t suffix = base.rfind("_q");
        suffix != std::string::npos && suffix + 3 >= base.size())
      base.resize(suffix);
    return builder_.constant(base, run_node({dequantize, inputs}).front());
  }

  // Weights that keep off their lowest code go on doing so, and to the bits that their name gives.
  static QuantizerSpec narrowed(QuantizerSpec spec, const std::string& name,
                                const at::Tensor& codes) {
    if (spec.low >= 0 || codes.numel() == 0) return spec;
    const auto largest = computable(codes).to(at::kInt).abs().max().item<std::int64_t>();
    for (int bits = 2; bits < spec.bits(); ++bits) {
      const std::int64_t high = (std::int64_t{1} << (bits - 1)) - 1;
      if (bits != 4 && name.ends_with(codes_suffix(bits)) && largest <= high) return {-high, high};
    }
    return largest <= spec.high ? QuantizerSpec{-spec.high, spec.high} : spec;
  }

  std::optional<Node> quantizer_for(const Node& dequantize) {
    const std::optional<std::int64_t> zero_point = zero_point_of(dequantize);
    if (!zero_point) return std::nullopt;
    const at::Tensor scale = frozen_.constant(dequantize, 1);
    const Codes codes = codes_of(dequantize);
    std::optional<QuantizerSpec> spec;
    std::string source;
    if (frozen_.initializers.contains(codes.origin)) {
      const at::Tensor& stored = frozen_.initializers.at(codes.origin);
      spec = QuantizerSpec::filling(stored.scalar_type());
      if (!spec) return std::nullopt;
      spec = narrowed(*spec, codes.origin, stored);
      source = real_values(dequantize, codes.origin);
    } else {
      const Node* quantize = links_.producer(codes.origin);
      if (quantize == nullptr || quantize->op != "QuantizeLinear" ||
          zero_point_of(*quantize) != zero_point ||
          !frozen_.constant(*quantize, 1).flatten().equal(scale.flatten())) {
        return std::nullopt;
      }
      spec = QuantizerSpec::filling(code_type_of(*quantize, frozen_.constant(*quantize, 2)));
      if (!spec) return std::nullopt;
      source = quantize->inputs[0];
    }
    spec = codes.within(*spec);
    spec->zero_point = *zero_point;
    spec->axis = scale.numel() > 1 ? dequantize.integer("axis", 1) : 0;
    if (spec->axis < 0 && graph_.initializers.contains(source))
      spec->axis += graph_.initializers.at(source).dim();
    if (scale.numel() == 1) graph_.initializers[dequantize.inputs[1]] = scale.reshape({});
    Attributes attributes = spec->attributes();
    for (const char* flag : {kAsFloat, kAsProduct}) {
      if (dequantize.integer(flag, 0) != 0) attributes[flag] = std::int64_t{1};
    }
    return Node{std::string(kQuantizer),
                dequantize.name,
                {source, dequantize.inputs[1]},
                dequantize.outputs,
                attributes};
  }

  // PyTorch quantizes a Linear's weights, and then turns them for its MatMul.
  std::optional<Node> transposed_weights(const Node& transpose) {
    const auto found = quantizers_.find(transpose.inputs[0]);
    if (found == quantizers_.end()) return std::nullopt;
    Node quantizer = found->second;
    const at::Tensor weights = graph_.constant(quantizer, 0);
    if (!weights.defined() || weights.dim() != 2 ||
        transpose.attribute<Ints>("perm", Ints{1, 0}) != Ints{1, 0})
      return std::nullopt;
    quantizer.name = transpose.name;
    quantizer.inputs[0] = builder_.constant(quantizer.inputs[0] + "_t", weights.t().contiguous());
    quantizer.outputs = transpose.outputs;
    quantizer.attributes["axis"] = 1 - quantizer.integer("axis", 0);
    return quantizer;
  }

  void thaw_bias(const Node& layer, std::string& operand) {
    if (!layer.has_input(1) || !quantizers_.contains(layer.inputs[0]) ||
        !quantizers_.contains(layer.inputs[1]))
      return;
    const Node* dequantize = links_.producer(operand);
    if (dequantize == nullptr || dequantize->op != "DequantizeLinear" ||
        zero_point_of(*dequantize) != 0)
      return;
    const std::string& input_scale = quantizers_[layer.inputs[0]].inputs[1];
    const std::string& weight_scale = quantizers_[layer.inputs[1]].inputs[1];
    const at::Tensor codes = frozen_.constant(*dequantize, 0);
    const at::Tensor given = frozen_.constant(*dequantize, 1);
    if (!codes.defined() || codes.dim() != 1 || graph_.initializers.at(input_scale).numel() != 1)
      return;
    const at::Tensor step =
        graph_.initializers.at(input_scale) * graph_.initializers.at(weight_scale);
    if (step.numel() != given.numel() || !step.reshape(-1).allclose(given.reshape(-1), 1e-5, 0))
      return;
    const std::string bias = real_values(*dequantize, dequantize->inputs[0]);
    operand = builder_.node(kBiasQuantizer, bias + "_d", {bias, input_scale, weight_scale});
  }

  const Graph frozen_;
  const Links links_;
  Graph& graph_;
  Builder builder_;
  std::map<std::string, Node> quantizers_;  // by their outputs
};

}  // namespace

Graph thaw(Graph graph) {
  Thawer(graph).run();
  prune(graph);
  return graph;
}

}  // namespace bitflock
