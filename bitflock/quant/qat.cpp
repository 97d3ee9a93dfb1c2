#include "bitflock/quant/qat.h"

#include <ATen/TensorOperators.h>

#include "bitflock/graph/codebooks.h"
#include "bitflock/quant/saturation.h"
#include "bitflock/quant/scales.h"

namespace bitflock {
namespace {

// AdamW moves every parameter at about the learning rate, and these have further to go than
// weights. The factors were chosen by the SQNR that they reach on ResNet-20, ResNet-18 and
// MobileNet.
struct Boost {
  double factor;
  double highest_rate;  // that it raises a learning rate to; beyond this, training falls apart

  [[nodiscard]] double under(const QatOptions& options) const {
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
      affected.insert(node.outputs.begin(), node.outputs.end());
    } else if (node.op == kQuantizer) {
      scales.insert(node.inputs[1]);
    }
  }
  return scales;
}

std::set<std::string> prescribed_scales(const Graph& graph, const Links& links,
                                        const Target& target) {
  std::set<std::string> scales;
  for (const Node& node : graph.nodes) {
    if (node.op == kQuantizer && litert::fixed_scale(links.producer(node.inputs[0]), 8, target))
      scales.insert(node.inputs[1]);
  }
  return scales;
}

// Half of a quantizer's codes.
float reach_of(const Node& quantizer) {
  const QuantizerSpec spec = QuantizerSpec::of(quantizer);
  return static_cast<float>(std::max<std::int64_t>(1, (spec.high - spec.low) / 2));
}

bool must_limit_pairs(const LayerWeight& weight, const Graph& graph, const QuantOptions& options) {
  const Node& layer = *weight.layer;
  const at::Tensor& values = graph.initializers.at(weight.name);
  return options.avoid_saturation && multiplies(layer) &&
         weight.quantizer->integer(kAsFloat, 0) == 0 &&
         QuantizerSpec::of(*weight.quantizer).low < -64 &&
         can_saturate(layer, values, options.target) && knows_pairs(layer, values, options.target);
}

// A weight's unit is its range.
void fit_weights(Trainable& trainable, const LayerWeight& weight, const Graph& graph,
                 const QuantOptions& options) {
  const Node& quantizer = *weight.quantizer;
  const QuantizerSpec spec = QuantizerSpec::of(quantizer);
  const at::Tensor scale = graph.constant(quantizer, 1);
  trainable.units = units_of(spec.axis == 0 ? scale : scale.median(), reach_of(quantizer));
  const Node& layer = *weight.layer;
  const at::Tensor& values = graph.initializers.at(weight.name);
  // A file from elsewhere that can saturate would be damaged by forcing its pairs.
  if (must_limit_pairs(weight, graph, options) &&
      is_safe(layer, graph, quantizer, options.target)) {
    trainable.constrain = [names = quantizer.inputs,
                           axis = output_axis(layer, values)](const Executor& executor) {
      limit_pairs(executor.initializer(names[0]), executor.initializer(names[1]), axis);
    };
  }
}

// Straight-through gradients push a weight to and fro across a rounding threshold, and training
// would end with it on either side by chance. This is the dampening of Nagel et al. (2022), kept
// apart from the gradient as AdamW keeps weight decay.
void damp_oscillations(Trainable& trainable, const Node& quantizer) {
  const QuantizerSpec spec = QuantizerSpec::of(quantizer);
  if (spec.bits() > 4) return;
  trainable.damp = [=, names = quantizer.inputs, reach = reach_of(quantizer)](
                       const Executor& executor, double pull) {
    const at::Tensor values = executor.initializer(names[0]).detach();
    const at::Tensor scale = executor.initializer(names[1]).detach();
    values.lerp_(quantize_to_codes(values, scale, spec) * along_axis(scale, values, spec.axis),
                 std::min(1.0, reach * pull));
  };
}

// A bias's unit is the largest product of a weight and a signed input.
void fit_bias(Trainable& trainable, const Node& layer, const Graph& graph, const Links& links,
              const QatOptions& options) {
  const Node* input = links.producer(layer.inputs[0]);
  const Node* weights = links.producer(layer.inputs[1]);
  if (input == nullptr || weights == nullptr || input->op != kQuantizer ||
      weights->op != kQuantizer)
    return;
  const at::Tensor step = graph.constant(*input, 1).max() * graph.constant(*weights, 1);
  if (step.numel() > 1 && step.sizes() != graph.initializers.at(trainable.name).sizes()) return;
  trainable.units = units_of(step, reach_of(*input) * reach_of(*weights));
  trainable.rate_factor = kBiasBoost.under(options);
  if (!options.quant.target.power_of_two || QuantizerSpec::of(*input).bits() > 8) return;
  trainable.ceiling = (step * options.quant.target.most_bias_steps)
                          .maximum(graph.initializers.at(trainable.name).abs());
  trainable.floor = -trainable.ceiling;
}

}  // namespace

std::vector<Trainable> qat_trainables(const Graph& graph, const FrozenLayers& frozen,
                                      const QatOptions& options) {
  const Links links(graph);
  std::vector<Trainable> trainable = trainable_weights(graph, frozen);
  std::map<std::string, Trainable> scales;
  for (const LayerWeight& weight : layer_weights(graph)) {
    const auto entry = std::ranges::find(trainable, weight.name, &Trainable::name);
    if (entry == trainable.end()) continue;
    if (weight.quantizer != nullptr && weight.quantizer->op == kQuantizer) {
      fit_weights(*entry, weight, graph, options.quant);
      if (options.adamw && !codebook_of(graph, weight.name))
        damp_oscillations(*entry, *weight.quantizer);
      if (codebook_of(graph, weight.name) && must_limit_pairs(weight, graph, options.quant))
        continue;
      scales[weight.quantizer->inputs[1]] = trainable_scale(graph, weight.quantizer->inputs[1]);
    } else if (multiplies(*weight.layer)) {
      fit_bias(*entry, *weight.layer, graph, links, options);
    }
  }
  if (options.quant.target.power_of_two) return trainable;

  std::set<std::string> fixed = scales_before(graph, trainable);
  fixed.merge(prescribed_scales(graph, links, options.quant.target));
  for (const Node& node : graph.nodes) {
    if (node.op != kQuantizer || graph.constant(node, 0).defined()) continue;
    const std::string& name = node.inputs[1];
    if (fixed.contains(name)) continue;
    Trainable& scale = scales.try_emplace(name, trainable_scale(graph, name)).first->second;
    scale.rate_factor = kActivationScaleBoost.under(options);
    const float largest = largest_scale(graph, links, node.inputs[0], QuantizerSpec::of(node));
    scale.ceiling = scale.ceiling.clamp_max(largest).maximum(graph.initializers.at(name));
  }
  for (auto& [name, scale] : scales) {
    scale.steps = options.range_steps;
    trainable.push_back(std::move(scale));
  }
  return trainable;
}

Graph with_safe_codebooks(Graph trained, const QuantOptions& options) {
  for (const LayerWeight& weight : layer_weights(trained)) {
    if (weight.quantizer == nullptr || !codebook_of(trained, weight.name) ||
        !must_limit_pairs(weight, trained, options) ||
        is_safe(*weight.layer, trained, *weight.quantizer, options.target))
      continue;
    const at::Tensor& values = trained.initializers.at(weight.name);
    at::Tensor& scale = trained.initializers.at(weight.quantizer->inputs[1]);
    const at::Tensor least = smallest_safe_scales(values, output_axis(*weight.layer, values));
    scale = scale.maximum(scale.sizes() == least.sizes() ? least : least.max());
    if (options.target.power_of_two) scale = power_of_two_above(scale);
  }
  return trained;
}

}  // namespace bitflock
