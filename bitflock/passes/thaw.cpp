#include <ATen/TensorOperators.h>

#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

class Thawer {
 public:
  explicit Thawer(Graph& graph) : frozen_(graph), links_(frozen_), graph_(graph), builder_(graph) {}

  void run() {
    graph_.nodes.clear();
    for (const Node& node : frozen_.nodes) {
      Node thawed = node;
      if (node.op == "DequantizeLinear") thaw_quantizer(node, thawed);
      if (node.op == "Conv" || node.op == "Gemm") thaw_bias(thawed);
      if (thawed.op == kQuantizer) scales_[thawed.outputs[0]] = thawed.inputs[1];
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
    const Ints zeros = to_ints(frozen_.constant(node, 2));
    if (zeros.empty() || zeros != Ints(zeros.size(), zeros[0])) return std::nullopt;
    return zeros[0];
  }

  std::string real_values(const Node& dequantize) {
    const Tensors inputs = {frozen_.constant(dequantize, 0), frozen_.constant(dequantize, 1),
                            frozen_.constant(dequantize, 2)};
    std::string base = dequantize.inputs[0];
    if (base.ends_with("_q")) base.resize(base.size() - 2);
    return builder_.constant(base, run_node({dequantize, inputs}).front());
  }

  void thaw_quantizer(const Node& dequantize, Node& thawed) {
    const std::optional<std::int64_t> zero_point = zero_point_of(dequantize);
    if (!zero_point) return;
    const at::Tensor scale = frozen_.constant(dequantize, 1);
    QuantizerSpec spec{.zero_point = *zero_point,
                       .axis = scale.numel() > 1 ? dequantize.integer("axis", 1) : 0};
    const at::Tensor codes = frozen_.constant(dequantize, 0);
    const Node* quantize = links_.producer(dequantize.inputs[0]);
    at::ScalarType type = at::kByte;
    std::string source;
    if (codes.defined()) {
      type = codes.scalar_type();
      if (type != at::kChar && type != at::kByte) return;
      source = real_values(dequantize);
    } else {
      if (quantize == nullptr || quantize->op != "QuantizeLinear" ||
          zero_point_of(*quantize) != zero_point || !frozen_.constant(*quantize, 1).equal(scale) ||
          quantize->attributes.contains("output_dtype")) {
        return;
      }
      if (quantize->has_input(2)) type = frozen_.constant(*quantize, 2).scalar_type();
      if (type != at::kChar && type != at::kByte) return;
      source = quantize->inputs[0];
    }
    if (type == at::kChar) {
      spec.low = codes.defined() && (codes > -128).all().item<bool>() ? -127 : -128;
      spec.high = 127;
    }
    thawed = {std::string(kQuantizer),
              dequantize.name,
              {source, dequantize.inputs[1]},
              dequantize.outputs,
              spec.attributes()};
  }

  void thaw_bias(Node& layer) {
    if (!layer.has_input(2) || !scales_.contains(layer.inputs[0]) ||
        !scales_.contains(layer.inputs[1]))
      return;
    const Node* dequantize = links_.producer(layer.inputs[2]);
    if (dequantize == nullptr || dequantize->op != "DequantizeLinear" ||
        zero_point_of(*dequantize) != 0)
      return;
    const std::string& input_scale = scales_[layer.inputs[0]];
    const std::string& weight_scale = scales_[layer.inputs[1]];
    const at::Tensor codes = frozen_.constant(*dequantize, 0);
    const at::Tensor given = frozen_.constant(*dequantize, 1);
    if (!codes.defined() || codes.dim() != 1 || frozen_.initializers.at(input_scale).numel() != 1)
      return;
    const at::Tensor step =
        frozen_.initializers.at(input_scale) * frozen_.initializers.at(weight_scale);
    if (step.numel() != given.numel() || !step.reshape(-1).allclose(given.reshape(-1), 1e-5, 0))
      return;
    const std::string bias = real_values(*dequantize);
    layer.inputs[2] = builder_.node(kBiasQuantizer, bias + "_d", {bias, input_scale, weight_scale});
  }

  const Graph frozen_;
  const Links links_;
  Graph& graph_;
  Builder builder_;
  std::map<std::string, std::string> scales_;  // of each quantizer's output
};

}  // namespace

Graph thaw(Graph graph) {
  Thawer(graph).run();
  prune(graph);
  return graph;
}

}  // namespace bitflock
