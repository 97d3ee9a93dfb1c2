#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

class Freezer {
 public:
  explicit Freezer(Graph& graph) : graph_(graph), builder_(graph) {}

  void run() {
    for (Node& node : builder_.take_nodes()) {
      if (node.op == kQuantizer) freeze_quantizer(node);
      if (node.op == kBiasQuantizer) freeze_bias(node);
      if (node.op == kLiveBatchNorm) {
        node.op = "BatchNormalization";
        node.outputs.resize(1);
      }
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  static void make_dequantize(Node& node, Names inputs, const at::Tensor& scale,
                              std::int64_t axis) {
    node.op = "DequantizeLinear";
    node.inputs = std::move(inputs);
    node.attributes.clear();
    if (scale.dim() > 0) node.attributes["axis"] = axis;
  }

  void freeze_quantizer(Node& node) {
    const QuantizerSpec spec = QuantizerSpec::of(node);
    const at::Tensor scale = graph_.constant(node, 1);
    const at::Tensor weights = graph_.constant(node, 0);
    const std::string base = node.inputs[0] + "_q";
    // Equal zero points are not shared: ONNX Runtime rewrites those of weights, and then fails to
    // load.
    const std::string zero = builder_.constant(
        node.inputs[0] + "_z", at::full(scale.sizes(), spec.zero_point, spec.code_type()));
    std::string codes;
    if (weights.defined()) {
      codes = builder_.constant(base, quantize_to_codes(weights, scale, spec));
    } else {
      codes = builder_.node("QuantizeLinear", base, {node.inputs[0], node.inputs[1], zero});
      if (scale.dim() > 0) graph_.nodes.back().attributes["axis"] = spec.axis;
    }
    make_dequantize(node, {codes, node.inputs[1], zero}, scale, spec.axis);
  }

  void freeze_bias(Node& node) {
    const at::Tensor step = graph_.constant(node, 1) * graph_.constant(node, 2);
    const at::Tensor codes = bias_in_steps(graph_.constant(node, 0), step).to(at::kInt);
    make_dequantize(node,
                    {builder_.constant(node.inputs[0] + "_q", codes),
                     builder_.constant(node.inputs[0] + "_s", step)},
                    step, 0);
  }

  Graph& graph_;
  Builder builder_;
};

}  // namespace

Graph freeze(Graph graph) {
  Freezer(graph).run();
  prune(graph);
  return graph;
}

}  // namespace bitflock
