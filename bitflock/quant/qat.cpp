#include "bitflock/quant/qat.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <set>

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
struct Boost {
  double factor;
  double highest_rate;  // that it raises a learning rate to; beyond this, training falls apart

  [[nodiscard]] double under(QatOptions options) const {
    return options.adamw && options.rate > 0 ? std::clamp(highest_rate / options.rate, 1.0, factor)
                                             : 1;
  }
};
constexpr Boost kBiasBoost{16, 0.001};
constexpr Boost kActivationScaleBoost{250, 0.01};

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

// The scales of activations that no trainable weight affects, such as the input's. Their values
// never change, and their gradients would take a backward pass through layers that need none.
std::set<std::string> scales_before(const Graph& graph, const std::vector<Trainable>& weights) {
  std::set<std::string> affected;
  for (const Trainable& weight : weights) affected.insert(weight.name);
  std::set<std::string> scales;
  for (const Node& node : graph.nodes) {
    if (std::ranges::any_of(node.inputs,
                            [&](const auto& name) { return affected.contains(name); })) {
      affected.insert(node.outputs[0]);
    } else if (node.op == kQuantizer) {
      scales.insert(node.inputs[1]);
    }
  }
  return scales;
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
      entry->rate_factor = kBiasBoost.under(options);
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
  const std::set<std::string> fixed = scales_before(graph, trainable);
  for (const Node& node : graph.nodes) {
    if (node.op != kQuantizer || graph.constant(node, 0).defined()) continue;
    const std::string& name = node.inputs[1];
    if (fixed.contains(name)) continue;
    Trainable& scale = scales.try_emplace(name, trainable_scale(graph, name)).first->second;
    scale.rate_factor = kActivationScaleBoost.under(options);
    const float largest =
        largest_scale(graph, links, node.inputs[0], QuantizerSpec::of(node).zero_point);
    scale.ceiling = scale.ceiling.clamp_max(largest).maximum(graph.initializers.at(name));
  }
  for (auto& [name, scale] : scales) trainable.push_back(std::move(scale));
  return trainable;
}

}  // namespace bitflock
