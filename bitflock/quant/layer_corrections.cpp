#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include "bitflock/base/activity.h"
#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/layers.h"
#include "bitflock/quant/compensation.h"
#include "bitflock/quant/corrections.h"
#include "bitflock/quant/precision.h"
#include "bitflock/quant/walk.h"

namespace bitflock {
namespace {

// A mean of errors needs few images, and each holds its activations in memory.
constexpr std::int64_t kImages = 64;

// In whole steps, whose sum is exact however the samples are sliced.
at::Tensor mean_shortfall(Walk& walk, const Node& layer, const Graph& twin, const at::Tensor& step,
                          Fleet& fleet) {
  const std::size_t place = walk.place_of(layer);
  const Walk::Part exact(walk.part(walk.graph(), place, {layer.outputs[0]}), fleet.lanes());
  const Walk::Part rounded(walk.part(twin, place, {layer.outputs[0]}), fleet.lanes());
  const std::int64_t axis = channel_axis(walk.graph().constant(layer, 1));
  const auto count_steps = [&](const Walk::Front* front) {
    const at::Tensor gap = (exact(front->exact)[0] - rounded(front->rounded)[0]).movedim(axis, -1);
    const at::Tensor steps = (gap / to_device(step, gap.device()))
                                 .round_()
                                 .clamp_(-0x1p30, 0x1p30)
                                 .reshape({-1, gap.size(-1)});
    return at::constant_pad_nd(steps.sum(0, false, at::kDouble).to(at::kLong), {0, 1},
                               steps.size(0));
  };
  at::Tensor total = at::zeros({1}, at::kLong);
  for (auto fronts = walk.fronts().pointers(); !fronts.done();)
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

Graph correct_layers(const Model& exact, Graph twin, const Workshop& shop) {
  const QuantOptions& options = shop.options;
  set_activity("correcting layers");
  Walk walk(exact, shop.ends, shop.few(kImages), shop.fleet);
  const Links links(walk.graph());
  const Links twin_links(twin);
  const std::vector<const Node*> layers = quantizable_layers(walk.graph());
  shop.progress.begin("correcting layers", std::ssize(layers), 0);
  shop.progress.count_in("layers");
  for (std::int64_t done = 0; const Node* layer : layers) {
    shop.progress.advance(done++, "");
    const Node& own = *twin_links.producer(layer->outputs[0]);
    const Node* weights = twin_links.producer(own.inputs[1]);
    if (weights == nullptr) continue;
    walk.advance_rounded(twin, walk.place_of(*layer));
    if (options.rounding == "compensated") {
      const at::Tensor rounded = compensated_weights(own, twin, walk, options, shop.fleet);
      if (rounded.defined()) twin.initializers[weights->inputs[0]] = rounded;
    }
    const std::string name = own_bias(*layer, walk.graph(), links);
    if (name.empty() || options.correct_bias != true) continue;
    walk.advance_exact(walk.place_of(*layer));
    const at::Tensor step =
        twin.constant(*twin_links.producer(own.inputs[0]), 1) * twin.constant(*weights, 1);
    at::Tensor& bias = twin.initializers.at(name);
    bias = bias + mean_shortfall(walk, *layer, twin, step, shop.fleet);
    const at::Tensor most = step * options.target.most_bias_steps;
    if (own.has_input(2) && own.inputs[2] != name) bias = bias.clamp(-most, most);
  }
  shop.progress.advance(std::ssize(layers), "");
  return twin;
}

}  // namespace bitflock
