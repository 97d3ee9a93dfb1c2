#include "bitflock/exec/fusion.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <ranges>

#include "bitflock/exec/coding_ops.h"
#include "bitflock/graph/builder.h"

namespace bitflock {

// NOLINTBEGIN(readability-redundant-declaration): only in a unity build
Fusion fuse_quantize, fuse_quantize_weights, fuse_table, fuse_activation, fuse_integer_conv,
    fuse_product, fuse_attention, fuse_binary, fuse_concat, fuse_view, fuse_upsampling,
    fuse_integer_max_pool, fuse_global_average, fuse_layer_norm, fuse_softmax, fuse_float_conv,
    fuse_transposed_conv, fuse_live_norm, fuse_gdn;
// NOLINTEND(readability-redundant-declaration)

namespace {

struct FusedStep {
  std::string_view first_operator;  // or any, if it is empty
  bool in_simulation;               // too, which the others are tested against
  Fusion* fuse;
};

// The first row that matches counts.
constexpr auto kFusedSteps = std::to_array<FusedStep>({
    {kQuantizer, false, fuse_quantize},
    {kQuantizer, false, fuse_quantize_weights},
    {"Conv", false, fuse_integer_conv},
    {"Conv", true, fuse_float_conv},
    {"ConvTranspose", true, fuse_transposed_conv},
    {"Gemm", false, fuse_product},
    {"MatMul", false, fuse_product},
    {"MatMul", false, fuse_attention},
    {"", false, fuse_table},
    {"", false, fuse_activation},
    {"Mul", true, fuse_gdn},
    {"Add", false, fuse_binary},
    {"Mul", false, fuse_binary},
    {"Concat", false, fuse_concat},
    {"", false, fuse_view},
    {"Resize", false, fuse_upsampling},
    {"MaxPool", false, fuse_integer_max_pool},
    {"GlobalAveragePool", false, fuse_global_average},
    {"ReduceMean", false, fuse_global_average},
    {"LayerNormalization", false, fuse_layer_norm},
    {"Softmax", false, fuse_softmax},
    {kLiveBatchNorm, true, fuse_live_norm},
});

// A step may stand before that of a parameter which it reads, so the order alone does not tell.
void drop_unread(Steps& steps, const Graph& graph) {
  std::map<std::string, int> readers;
  for (const Port& output : graph.outputs) ++readers[output.name];
  for (const auto& step : steps) {
    for (const std::string& name : step->node().inputs) ++readers[name];
  }
  for (auto& step : steps | std::views::reverse) {
    if (std::ranges::any_of(step->node().outputs,
                            [&](const auto& name) { return readers[name] > 0; }))
      continue;
    for (const std::string& name : step->node().inputs) --readers[name];
    step.reset();
  }
  std::erase(steps, nullptr);
}

}  // namespace

bool Matcher::is_fixed(const Curve& curve) const {
  return std::ranges::all_of(curve.nodes, [&](const Node* node) {
    return node->op == kQuantizer || std::ranges::all_of(node->inputs, [&](const auto& name) {
             const auto found = graph.initializers.find(name);
             return found == graph.initializers.end() ||
                    (!changing.contains(name) && found->second.dim() <= 1 &&
                     found->second.dtype() == at::kFloat);
           });
  });
}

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

Steps plan_steps(const Graph& graph, const Runtime& runtime, bool for_training,
                 const TensorSet& changing) {
  // A GPU's forward pass has the gradients' format, and scores need the exact one.
  Runtime fused_in = runtime;
  if (!runtime.device.is_cpu() && !for_training) fused_in.gradients = Gradients::float32;
  Matcher matcher{graph, fused_in, for_training && runtime.integer && graph.uses(kQuantizer),
                  changing};
  Steps steps;
  for (const Node& node : graph.nodes) {
    if (matcher.absorbed.contains(&node)) continue;
    std::unique_ptr<const Step> step;
    for (const FusedStep& row : kFusedSteps) {
      if (!step && (node.op == row.first_operator || row.first_operator.empty()) &&
          (runtime.integer || row.in_simulation))
        step = row.fuse(node, matcher);
    }
    steps.push_back(step ? std::move(step) : plain_step(node, runtime));
  }
  drop_unread(steps, graph);
  return steps;
}

}  // namespace bitflock
