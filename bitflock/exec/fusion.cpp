#include "bitflock/exec/fusion.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "bitflock/exec/coding_ops.h"
#include "bitflock/graph/builder.h"

namespace bitflock {

// NOLINTBEGIN(readability-redundant-declaration): only in a unity build
Fusion fuse_quantize, fuse_quantize_weights, fuse_integer_conv, fuse_integer_product,
    fuse_integer_add, fuse_integer_max_pool, fuse_integer_global_average, fuse_float_conv,
    fuse_transposed_conv, fuse_live_norm, fuse_gdn;
// NOLINTEND(readability-redundant-declaration)

namespace {

struct FusedStep {
  std::string_view first_operator;
  bool on_integer_path;
  Fusion* fuse;
};

// The first row that matches counts.
constexpr auto kFusedSteps = std::to_array<FusedStep>({
    {kQuantizer, true, fuse_quantize},
    {kQuantizer, true, fuse_quantize_weights},
    {"Conv", true, fuse_integer_conv},
    {"Gemm", true, fuse_integer_product},
    {"MatMul", true, fuse_integer_product},
    {"Add", true, fuse_integer_add},
    {"MaxPool", true, fuse_integer_max_pool},
    {"GlobalAveragePool", true, fuse_integer_global_average},
    {"Conv", false, fuse_float_conv},
    {"ConvTranspose", false, fuse_transposed_conv},
    {kLiveBatchNorm, false, fuse_live_norm},
    {"Mul", false, fuse_gdn},
});

}  // namespace

at::Tensor Matcher::shaped_like(const std::string& weights, int depth) const {
  constexpr int kLongestChain = 100;  // a file's own may be long enough to fill the stack
  if (graph.initializers.contains(weights)) return graph.initializers.at(weights);
  const Node* node = links.producer(weights);
  if (node != nullptr && node->op == kQuantizer && node->integer(kAsFloat, 0) != 0)
    return graph.constant(*node, 0);
  if (node == nullptr || depth == kLongestChain || flow.varies(weights) ||
      !node->is_any_of({"Gather", "Max", "Mul", "Reshape", "Sub", "Transpose", kLowerBound}))
    return {};
  at::Tensor source = shaped_like(node->inputs[0], depth + 1);
  if (!source.defined() || node->is_any_of({"Max", "Mul", "Sub", kLowerBound})) return source;
  if (node->op == "Gather") return source.flatten();  // only its type counts
  const Ints sizes = node->op == "Reshape" ? to_ints(graph.constant(*node, 1))
                                           : node->attribute<Ints>("perm", Ints{});
  if (node->op == "Transpose")
    return std::ssize(sizes) == source.dim() ? source.permute(sizes) : at::Tensor();
  return !sizes.empty() && std::ranges::min(sizes) > 0
             ? at::zeros({}, source.options()).expand(sizes)
             : at::Tensor();
}

at::Tensor Matcher::packable_filters(const Node& layer) const {
  const at::Tensor weights = layer.has_input(1) ? shaped_like(layer.inputs[1]) : at::Tensor();
  const bool fits = weights.defined() && weights.dim() == 4 &&
                    weights.scalar_type() == at::kFloat && weights.numel() > 0 &&
                    !graph.constant(layer, 0).defined() &&
                    (!layer.has_input(2) || shaped_like(layer.inputs[2]).defined());
  return fits ? weights : at::Tensor();
}

Steps plan_steps(const Graph& graph, const Runtime& runtime, bool for_training) {
  // A GPU's forward pass has the gradients' format, and scores need the exact one.
  Runtime fused_in = runtime;
  if (!runtime.device.is_cpu() && !for_training) fused_in.gradients = Gradients::float32;
  Matcher matcher{graph, fused_in, for_training};
  Steps steps;
  for (const Node& node : graph.nodes) {
    if (matcher.absorbed.contains(&node)) continue;
    std::unique_ptr<const Step> step;
    for (const FusedStep& row : kFusedSteps) {
      if (!step && node.op == row.first_operator && (runtime.integer || !row.on_integer_path))
        step = row.fuse(node, matcher);
    }
    steps.push_back(step ? std::move(step) : plain_step(node, runtime));
  }
  return steps;
}

}  // namespace bitflock
