#include "bitflock/quant/qat.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "bitflock/exec/quantizer.h"
#include "bitflock/exec/step.h"
#include "bitflock/quant/placement.h"
#include "bitflock/quant/saturation.h"

namespace bitflock {
namespace {

// A weight's unit is its range; a bias's is the largest product of a weight and a signed input.
constexpr float kWeightSteps = 127;
constexpr float kBiasSteps = 127 * 127;
// AdamW moves every parameter at about the learning rate, and these have further to go than
// weights. The factors were chosen by the SQNR that they reach on ResNet-20, ResNet-18 and
// MobileNet.
constexpr double kBiasRate = 16;
constexpr double kActivationScaleRate = 250;
// How far a scale may move from where it starts. This keeps it positive, and its bias in range.
constexpr double kScaleFreedom = 8;

std::vector<float> units_of(const at::Tensor& scale, float factor) {
  const at::Tensor units = (scale * factor).contiguous();
  const std::span<const float> values = elements<float>(units);
  return {values.begin(), values.end()};
}

Trainable trainable_scale(const Graph& graph, const std::string& name) {
  const at::Tensor& scale = graph.initializers.at(name);
  return {name, false, units_of(scale, 1), 1, scale / kScaleFreedom, scale * kScaleFreedom};
}

}  // namespace

std::vector<Trainable> qat_trainables(const Graph& graph, const FrozenLayers& frozen,
                                      QatOptions options) {
  std::vector<Trainable> trainable = trainable_weights(graph, frozen);
  std::map<std::string, Trainable> scales;
  for (const LayerWeight& weight : layer_weights(graph)) {
    const auto entry = std::ranges::find(trainable, weight.name, &Trainable::name);
    if (entry == trainable.end() || weight.quantizer == nullptr) continue;
    const Node& quantizer = *weight.quantizer;
    const at::Tensor scale = graph.constant(quantizer, 1);
    if (quantizer.op == kBiasQuantizer) {
      entry->units = units_of(scale * graph.constant(quantizer, 2), kBiasSteps);
      if (options.adamw) entry->rate_factor = kBiasRate;
      continue;
    }
    const std::int64_t axis = QuantizerSpec::of(quantizer).axis;
    entry->units = units_of(axis == 0 ? scale : scale.median(), kWeightSteps);
    if (options.avoid_saturation &&
        can_saturate(*weight.layer, graph.initializers.at(weight.name))) {
      entry->constrain = [names = quantizer.inputs, axis](const Executor& executor) {
        limit_pairs(executor.initializer(names[0]), executor.initializer(names[1]), axis);
      };
    }
    scales[quantizer.inputs[1]] = trainable_scale(graph, quantizer.inputs[1]);
  }

  const Links links(graph);
  for (const Node& node : graph.nodes) {
    if (node.op != kQuantizer || graph.constant(node, 0).defined()) continue;
    const std::string& name = node.inputs[1];
    Trainable& scale = scales.try_emplace(name, trainable_scale(graph, name)).first->second;
    if (options.adamw) scale.rate_factor = kActivationScaleRate;
    const float largest =
        largest_scale(graph, links, node.inputs[0], QuantizerSpec::of(node).zero_point);
    scale.ceiling = scale.ceiling.clamp_max(largest).maximum(graph.initializers.at(name));
  }
  for (auto& [name, scale] : scales) trainable.push_back(std::move(scale));
  return trainable;
}

}  // namespace bitflock
