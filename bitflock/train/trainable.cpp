#include "bitflock/train/trainable.h"

#include <fnmatch.h>

#include <algorithm>

#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

// PyTorch names a layer "layer1.0.conv1" in weights, and "/layer1/layer1.0/conv1" in nodes.
bool matches(const std::string& pattern, const std::string& name) {
  std::string dotted = name.substr(name.starts_with('/') ? 1 : 0);
  std::ranges::replace(dotted, '/', '.');
  return std::ranges::any_of(Names{pattern, pattern + ".*"}, [&](const std::string& glob) {
    return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
           ::fnmatch(glob.c_str(), dotted.c_str(), 0) == 0;
  });
}

std::vector<std::size_t> weight_inputs(const Node& node, const Links& links) {
  if (has_trait(node, kHasBias)) return {1, 2};
  if (has_trait(node, kHasWeights)) return {1};
  if (node.op != "Add" || node.inputs.size() != 2) return {};
  const bool adds_bias = std::ranges::any_of(node.inputs, [&](const std::string& input) {
    const Node* source = links.producer(input);
    if (source != nullptr && source->op == kQuantizer) source = links.producer(source->inputs[0]);
    return source != nullptr && multiplies(*source);
  });
  return adds_bias ? std::vector<std::size_t>{0, 1} : std::vector<std::size_t>{};
}

}  // namespace

bool names_layer(const std::string& pattern, const Node& layer, const std::string& initializer) {
  return (!initializer.empty() && matches(pattern, initializer)) || matches(pattern, layer.label());
}

FrozenLayers::FrozenLayers(const Graph& graph, Names patterns, Names exempt)
    : patterns_(std::move(patterns)), exempt_(std::move(exempt)) {
  const std::vector<LayerWeight> weights = layer_weights(graph);
  if (weights.empty()) throw InputError("the model has no weights to train");
  for (const std::string& pattern : patterns_) {
    if (std::ranges::none_of(weights, [&](const LayerWeight& w) {
          return names_layer(pattern, *w.layer, w.name);
        })) {
      throw InputError(
          "train.freeze: '{}' matches no weight or node; the first are '{}' and '{}', and "
          "'bitflock "
          "inspect' lists them all",
          pattern, weights.front().name, weights.front().layer->label());
    }
  }
}

bool FrozenLayers::contains(const Node& layer, const std::string& initializer) const {
  if (std::ranges::count(added_, initializer) > 0) return true;
  return std::ranges::count(exempt_, initializer) == 0 &&
         std::ranges::any_of(patterns_, [&](const auto& pattern) {
           return names_layer(pattern, layer, initializer);
         });
}

std::vector<LayerWeight> layer_weights(const Graph& graph) {
  const Links links(graph);
  std::vector<LayerWeight> weights;
  const Flow flow(graph);
  for (const Node& node : graph.nodes) {
    if (flow.in_postprocessing(node) || takes_expectation(graph, node)) continue;
    for (const std::size_t input : weight_inputs(node, links)) {
      if (!node.has_input(input)) continue;
      const Node* quantizer = links.producer(node.inputs[input]);
      if (quantizer != nullptr && quantizer->op != kQuantizer && quantizer->op != kBiasQuantizer)
        continue;
      const std::string& name = quantizer != nullptr ? quantizer->inputs[0] : node.inputs[input];
      const auto found = graph.initializers.find(name);
      if (found != graph.initializers.end() && found->second.scalar_type() == at::kFloat) {
        weights.push_back({&node, quantizer, name});
      }
    }
  }
  return weights;
}

std::vector<Trainable> trainable_weights(const Graph& graph, const FrozenLayers& frozen) {
  const std::vector<LayerWeight> weights = layer_weights(graph);
  std::set<std::string> settled;
  for (const LayerWeight& weight : weights) {
    if (frozen.contains(*weight.layer, weight.name)) settled.insert(weight.name);
  }
  std::vector<Trainable> trainable;
  for (const LayerWeight& weight : weights) {
    if (!settled.insert(weight.name).second) continue;
    trainable.push_back(
        {weight.name, multiplies(*weight.layer) && graph.initializers.at(weight.name).dim() > 1});
  }
  if (trainable.empty()) throw InputError("train.freeze leaves no weight to train");
  return trainable;
}

}  // namespace bitflock
