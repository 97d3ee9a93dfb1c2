#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include <ATen/ops/full.h>
#include "bitflock/base/activity.h"
#include "bitflock/graph/builder.h"
#include "bitflock/quant/corrections.h"
#include "bitflock/quant/precision.h"

namespace bitflock {
namespace {

// A mean of errors needs few images, and each holds its activations in memory.
constexpr std::int64_t kCorrectingImages = 64;

// That of the layer's quantizer, or one that is fine enough for an input that stays float.
at::Tensor step_of_input(ActivationCache& cache, const Node& layer, const Graph& twin,
                         const Links& twin_links, Fleet& fleet) {
  const Node* quantizer = twin_links.producer(twin_links.producer(layer.outputs[0])->inputs[0]);
  if (quantizer != nullptr && quantizer->op == kQuantizer) return twin.constant(*quantizer, 1);
  const auto peak = [&](const ActivationCache::Front* front) {
    return front->rounded.at(layer.inputs[0]).abs().max().reshape(1);
  };
  at::Tensor largest = at::full({1}, 1e-10);
  for (auto fronts = cache.fronts().pointers(); !fronts.done();)
    largest = largest.maximum(fleet.sum(fronts.next(), peak, Merge::max).cpu());
  constexpr double kSteps = 1024;
  return largest[0] / kSteps;
}

// In whole steps, whose sum is exact however the samples are sliced.
at::Tensor mean_shortfall(ActivationCache& cache, const Node& layer, const Graph& twin,
                          const at::Tensor& step, Fleet& fleet) {
  const std::size_t place = cache.place_of(layer);
  const ActivationCache::Part exact(cache.part(cache.graph(), place, {layer.outputs[0]}),
                                    fleet.threads());
  const ActivationCache::Part rounded(cache.part(twin, place, {layer.outputs[0]}), fleet.threads());
  const std::int64_t axis = channel_axis(cache.graph().constant(layer, 1));
  const auto count_steps = [&](const ActivationCache::Front* front) {
    const at::Tensor gap = (exact(front->exact)[0] - rounded(front->rounded)[0]).movedim(axis, -1);
    const at::Tensor steps = (gap / to_device(step, gap.device()))
                                 .round_()
                                 .clamp_(-0x1p30, 0x1p30)
                                 .reshape({-1, gap.size(-1)});
    return at::constant_pad_nd(steps.sum(0, false, at::kDouble).to(at::kLong), {0, 1},
                               steps.size(0));
  };
  at::Tensor total = at::zeros({1}, at::kLong);
  for (auto fronts = cache.fronts().pointers(); !fronts.done();)
    total = total + fleet.sum(fronts.next(), count_steps).cpu();
  return (total.slice(0, 0, -1).to(at::kDouble) / total[-1] * step).to(at::kFloat);
}

}  // namespace

Graph with_own_biases(Graph graph) {
  const Graph original = graph;
  Builder builder(graph);
  for (const Node* layer : quantizable_layers(original)) {
    if (layer->op == "MatMul" || !has_own_filters(*layer) || layer->has_input(2)) continue;
    const at::Tensor weights = original.constant(*layer, 1);
    Names& inputs = graph.nodes[layer - original.nodes.data()].inputs;
    inputs.resize(2);
    inputs.push_back(builder.constant(inputs[1] + "_bias",
                                      at::zeros({weights.size(output_axis(*layer, weights))})));
  }
  return graph;
}

Graph correct_layers(const Model& exact, Graph twin, const CalibrationContext& context) {
  const QuantOptions& options = context.options;
  set_activity("correcting layers");
  ActivationCache cache(exact, context.ends, context.few(kCorrectingImages), context.fleet);
  const Links links(cache.graph());
  const Links twin_links(twin);
  const std::vector<const Node*> layers = quantizable_layers(cache.graph());
  context.progress.begin("correcting layers", std::ssize(layers), 0);
  context.progress.count_in("layers");
  for (std::int64_t done = 0; const Node* layer : layers) {
    context.progress.advance(done++, "");
    const Node& own = *twin_links.producer(layer->outputs[0]);
    const Node* weights = twin_links.producer(own.inputs[1]);
    if (weights == nullptr) continue;
    cache.advance_rounded(twin, cache.place_of(*layer));
    const at::Tensor input_step = step_of_input(cache, *layer, twin, twin_links, context.fleet);
    if (options.rounding == "compensated") {
      const at::Tensor rounded = gptq_weights(own, twin, input_step, cache, options, context.fleet);
      if (rounded.defined()) twin.initializers[weights->inputs[0]] = rounded;
    }
    const std::string name = own_bias(*layer, cache.graph(), links);
    if (name.empty() || options.correct_bias != true) continue;
    cache.advance_exact(cache.place_of(*layer));
    const at::Tensor step = input_step * twin.constant(*weights, 1);
    at::Tensor& bias = twin.initializers.at(name);
    bias = bias + mean_shortfall(cache, *layer, twin, step, context.fleet);
    const at::Tensor most = step * options.target.most_bias_steps;
    if (own.has_input(2) && own.inputs[2] != name) bias = bias.clamp(-most, most);
  }
  context.progress.advance(std::ssize(layers), "");
  return twin;
}

}  // namespace bitflock
