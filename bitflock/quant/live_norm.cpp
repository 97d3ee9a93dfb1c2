#include "bitflock/quant/live_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/exec/quantizer.h"
#include "bitflock/quant/saturation.h"
#include "bitflock/train/restored_norm.h"

namespace bitflock {
namespace {

constexpr float kEpsilon = 1e-5F;
constexpr double kGainFreedom = 8;  // it is divided by, so it must stay away from zero

at::Tensor folded_gain(const at::Tensor& gain, const at::Tensor& variance) {
  return gain / (variance + kEpsilon).sqrt();
}

}  // namespace

LiveNorm::LiveNorm(const Model& folded, const TensorSet& normalized, const Target& target,
                   const PlainSlices& slices, Fleet& fleet, Progress& progress)
    : folded_(folded.graph), live_(folded.graph) {
  const Links links(folded_);
  Names outputs;
  Ints channels;
  for (const Node& node : folded_.nodes) {
    if (node.op != "Conv" || !node.has_input(2) || !normalized.contains(node.outputs[0])) continue;
    const Node* weights = links.producer(node.inputs[1]);
    const Node* bias = links.producer(node.inputs[2]);
    const std::string& offset = bias != nullptr ? bias->inputs[0] : node.inputs[2];
    if (weights == nullptr || links.sole_reader(node.inputs[1]) == nullptr ||
        links.sole_reader(offset) == nullptr || folded_.constant(*weights, 0).dim() != 4) {
      continue;
    }
    layers_.push_back({outputs.emplace_back(node.outputs[0]), weights->inputs[0],
                       weights->inputs[1], offset,
                       !target.power_of_two && folded_.constant(*weights, 1).numel() > 1 &&
                           links.readers(weights->inputs[1]).size() <= 2});
    channels.push_back(folded_.constant(*weights, 0).size(0));
  }
  if (!empty()) build(moments_of(folded, outputs, channels, slices, fleet, progress));
}

std::string LiveNorm::add_convolution(const Layer& layer, const Node& conv, const Links& links,
                                      Builder& builder) {
  const std::string& base = layer.weights;
  const auto convolve = [&](const std::string& weights) {
    std::string sums = builder.node("Conv", base, {conv.inputs[0], weights}, conv.attributes);
    live_.nodes.back().name = conv.label();
    return sums;
  };
  if (layer.scale_takes_gain) return convolve(conv.inputs[1]);
  const std::string epsilon = builder.constant("norm_epsilon", at::scalar_tensor(kEpsilon));
  const std::string spread =
      builder.node("Sqrt", base, {builder.node("Add", base, {layer.variance, epsilon})});
  const std::string gain = builder.node("Div", base, {layer.gain, spread});
  const auto shaped = [&](const Ints& sizes) {
    return builder.node("Reshape", base, {gain, builder.constant(base, int_tensor(sizes))});
  };
  const std::string gained = builder.node("Mul", base, {layer.weights, shaped({-1, 1, 1, 1})});
  const std::string sums = convolve(builder.node(kQuantizer, base, {gained, layer.scale},
                                                 links.producer(conv.inputs[1])->attributes));
  return builder.node("Div", base, {sums, shaped({-1, 1, 1})});
}

void LiveNorm::build(const Tensors& moments) {
  const Links links(folded_);
  Builder builder(live_);
  const std::string settled = builder.constant("norm_settled", at::scalar_tensor(0));

  for (Node& node : builder.take_nodes()) {
    const auto layer = std::ranges::find(layers_, node.outputs[0], &Layer::output);
    if (layer == layers_.end()) {
      live_.nodes.push_back(std::move(node));
      continue;
    }
    const at::Tensor& measured = moments[layer - layers_.begin()];
    const at::Tensor mean = measured[0].to(at::kFloat);
    const at::Tensor variance = (measured[1] - measured[0].square()).clamp_min(0).to(at::kFloat);
    const std::string& base = layer->weights;
    layer->gain = builder.constant(base + "_gain", (variance + kEpsilon).sqrt());
    layer->mean = builder.constant(base + "_mean", mean - live_.initializers.at(layer->offset));
    layer->variance = builder.constant(base + "_variance", variance);
    live_.initializers[layer->offset] = mean;

    const std::string sums = add_convolution(*layer, node, links, builder);
    live_.nodes.push_back(
        {std::string(kLiveBatchNorm),
         "",
         {sums, layer->gain, layer->offset, layer->mean, layer->variance, settled},
         {layer->output, builder.fresh_name(base), builder.fresh_name(base)},
         {{"epsilon", kEpsilon}}});
  }
  prune(live_);
}

std::vector<Trainable> LiveNorm::trainables(std::vector<Trainable> trainable) const {
  for (const Layer& layer : layers_) {
    const auto weights = std::ranges::find(trainable, layer.weights, &Trainable::name);
    if (weights == trainable.end()) continue;
    if (weights->constrain && !layer.scale_takes_gain) {
      weights->constrain = [layer](const Executor& executor) {
        const at::Tensor gain =
            folded_gain(executor.initializer(layer.gain), executor.initializer(layer.variance));
        limit_pairs(executor.initializer(layer.weights), executor.initializer(layer.scale) / gain,
                    0);
      };
    }
    const at::Tensor& gain = live_.initializers.at(layer.gain);
    const std::span<const float> units = elements<float>(gain);
    trainable.push_back({layer.gain,
                         false,
                         {units.begin(), units.end()},
                         1,
                         gain / kGainFreedom,
                         gain * kGainFreedom});
  }
  return trainable;
}

Graph LiveNorm::fold(const Graph& trained) const {
  Graph graph = folded_;
  graph.codebooks = trained.codebooks;
  const auto learnt = [&](const std::string& name) { return trained.initializers.at(name); };
  for (auto& [name, value] : graph.initializers) {
    if (trained.initializers.contains(name)) value = learnt(name);
  }
  for (const Layer& layer : layers_) {
    const at::Tensor gain = folded_gain(learnt(layer.gain), learnt(layer.variance));
    graph.initializers[layer.weights] = learnt(layer.weights) * gain.reshape({-1, 1, 1, 1});
    if (layer.scale_takes_gain) graph.initializers[layer.scale] = learnt(layer.scale) * gain;
    graph.initializers[layer.offset] = learnt(layer.offset) - learnt(layer.mean) * gain;
  }
  return graph;
}

}  // namespace bitflock
