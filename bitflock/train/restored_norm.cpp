#include "bitflock/train/restored_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

constexpr double kNormEpsilon = 1e-5;  // ONNX's default

// Not those on pooled features, of which a slice has too few.
std::vector<const Node*> layers_to_normalize(const Graph& graph, const FrozenLayers& frozen) {
  const Links links(graph);
  const Flow flow(graph);
  const TensorSet inner = before_layers(graph);
  TensorSet pooled;
  std::vector<const Node*> layers;
  for (const Node& node : graph.nodes) {
    const auto is_map = [&](const std::string& input) {
      return flow.is_activation(input) && !pooled.contains(input);
    };
    if (has_trait(node, kPoolsGlobally) || node.op == "ReduceMean" ||
        std::ranges::none_of(node.inputs, is_map)) {
      pooled.insert(node.outputs[0]);
      continue;
    }
    const auto is_own = [&](std::size_t input) {
      return graph.constant(node, input).defined() &&
             links.sole_reader(node.inputs[input]) != nullptr;
    };
    const Node* next = links.sole_reader(node.outputs[0]);
    if (node.op == "Conv" && inner.contains(node.outputs[0]) && is_own(1) &&
        graph.constant(node, 2).defined() && graph.constant(node, 1).dim() == 4 &&
        !frozen.contains(node, node.inputs[1]) &&
        (next == nullptr || next->op != "BatchNormalization"))
      layers.push_back(&node);
  }
  return layers;
}

// Its filters get the length that fresh ones have, so that one rate suits them all.
void add_normalized(Node conv, const at::Tensor& moments, Graph& graph, Builder& builder) {
  constexpr double kShortest = 1e-4;
  const std::string output = conv.outputs[0];
  const std::string base = conv.inputs[1];
  const at::Tensor weights = graph.constant(conv, 1).to(at::kDouble);
  const at::Tensor lengths = weights.flatten(1).square().sum(1).sqrt().clamp_min(kShortest);
  const at::Tensor mean = (moments[0] - graph.constant(conv, 2)) / lengths;
  const at::Tensor variance = (moments[1] - moments[0].square()).clamp_min(0) / lengths.square();
  graph.initializers[base] = (weights / lengths.view({-1, 1, 1, 1})).to(at::kFloat);
  conv.inputs.resize(2);
  conv.name = conv.label();
  conv.outputs = {builder.fresh_name(output)};
  const auto constant = [&](const char* suffix, const at::Tensor& values) {
    return builder.constant(base + suffix, values.to(at::kFloat));
  };
  graph.nodes.push_back(conv);
  graph.nodes.push_back(
      {"BatchNormalization",
       "",
       {conv.outputs[0], constant("_gain", (variance + kNormEpsilon).sqrt() * lengths),
        constant("_offset", moments[0]), constant("_mean", mean), constant("_variance", variance)},
       {output}});
}

}  // namespace

Tensors moments_of(const Model& model, const Names& tensors, const Ints& channels,
                   const PlainSlices& slices, Fleet& fleet, Progress& progress) {
  const FixedModel observed(model, fleet.threads(), tensors);
  const auto measure = [&](const Slice& slice) {
    Tensors parts;
    for (const at::Tensor& result : observed(slice.inputs)) {
      const at::Tensor rows = result.movedim(-3, -1).flatten(0, -2).to(at::kDouble);
      parts.push_back(at::stack({rows.mean(0), rows.square().mean(0)}) * slice.size());
    }
    const at::Tensor all = at::cat(parts, 1).cpu();
    return std::vector(all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel());
  };
  at::Tensor total = at::scalar_tensor(0, at::kDouble);
  sweep_samples(slices, fleet, progress, "measuring statistics", [&](const Batch<Slice>& batch) {
    for (const std::vector<double>& part : fleet.gather(batch, measure))
      total = total + at::tensor(part, at::kDouble);
  });
  return (total.reshape({2, -1}) / slices.samples.size()).split_with_sizes(channels, 1);
}

Graph restore_batch_norm(const Model& folded, const FrozenLayers& frozen, const PlainSlices& slices,
                         Fleet& fleet, Progress& progress) {
  Names outputs;
  Ints channels;
  for (const Node* layer : layers_to_normalize(folded.graph, frozen)) {
    outputs.push_back(layer->outputs[0]);
    channels.push_back(folded.graph.constant(*layer, 1).size(0));
  }
  Graph graph = folded.graph;
  if (outputs.empty()) return graph;
  const Tensors moments = moments_of(folded, outputs, channels, slices, fleet, progress);
  Builder builder(graph);
  for (Node& node : builder.take_nodes()) {
    const auto found = std::ranges::find(outputs, node.outputs[0]);
    if (found == outputs.end()) {
      graph.nodes.push_back(std::move(node));
    } else {
      add_normalized(std::move(node), moments[found - outputs.begin()], graph, builder);
    }
  }
  prune(graph);
  return graph;
}

}  // namespace bitflock
