#include "bitflock/quant/damage.h"

#include "bitflock/base/activity.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

// `part` of the float model begins with the layer, whose quantizers it gets from the whole twin.
Graph with_quantizers_of(const std::string& output, Graph part, const Graph& twin,
                         const Links& links) {
  const Node& layer = *links.producer(output);
  part.initializers.insert(twin.initializers.begin(), twin.initializers.end());
  Builder builder(part);
  for (Node& node : builder.take_nodes()) {
    for (std::size_t i = 0; node.outputs[0] == output && i < node.inputs.size(); ++i) {
      const Node* quantizer = links.producer(layer.inputs[i]);
      if (quantizer == nullptr || !has_trait(*quantizer, kFakeQuantizes)) continue;
      Names inputs = quantizer->inputs;
      inputs[0] = node.inputs[i];
      node.inputs[i] = builder.node(quantizer->op, "alone", inputs, quantizer->attributes);
    }
    const Node* result = node.outputs[0] == after_activation(links, output)
                             ? quantizer_of(links, node.outputs[0])
                             : nullptr;
    Node& added = part.nodes.emplace_back(node);
    if (result == nullptr) continue;
    added.outputs[0] = builder.fresh_name("unrounded");
    part.nodes.push_back({result->op,
                          "",
                          {added.outputs[0], result->inputs[1]},
                          {node.outputs[0]},
                          result->attributes});
  }
  return part;
}

}  // namespace

std::vector<Damage> rank_layers(const Model& quantized, const Names& ends, const PartsOf& parts,
                                const PlainSlices& slices, Fleet& fleet, Progress& progress) {
  set_activity("ranking the layers");
  const Links links(quantized.graph);
  ActivationCache cache({remove_quantizers(quantized.graph), quantized.runtime}, ends, slices,
                        fleet);
  // For each part, the power between two sets of ends that `measure` gives.
  const auto total = [&](auto measure) {
    const auto powers = [&](ActivationCache::Front* front) {
      const auto [ours, others] = measure(*front);
      const Tensors compared = others.empty() ? others : parts(others);
      std::vector<double> own;
      for (const at::Tensor& part : parts(ours))
        own.push_back(
            power_between({part}, others.empty() ? others : Tensors{compared[own.size()]}));
      return own;
    };
    std::vector<double> sums;
    for (auto fronts = cache.fronts().pointers(); !fronts.done();) {
      for (const std::vector<double>& own : fleet.gather(fronts.next(), powers)) {
        sums.resize(own.size());
        std::ranges::transform(sums, own, sums.begin(), std::plus());
      }
    }
    return sums;
  };
  const ActivationCache::Part whole(cache.part(cache.graph(), 0, ends), fleet.threads());
  const std::vector<double> signals = total([&](ActivationCache::Front& front) {
    return std::pair(front.ends = whole(front.exact), Tensors{});
  });

  const std::vector<const Node*> layers = quantizable_layers(cache.graph());
  progress.begin("ranking the layers", std::ssize(layers), 0);
  progress.count_in("layers");
  std::vector<Damage> ranking;
  for (std::int64_t done = 0; const Node* layer : layers) {
    const std::string& output = layer->outputs[0];
    if (links.producer(links.producer(output)->inputs[1]) != nullptr) {
      cache.advance_exact(cache.place_of(*layer));
      Model rest = cache.part(cache.graph(), cache.place_of(*layer), ends);
      rest.graph = with_quantizers_of(output, std::move(rest.graph), quantized.graph, links);
      const ActivationCache::Part alone(rest, fleet.threads());
      const std::vector<double> noises = total(
          [&](ActivationCache::Front& front) { return std::pair(front.ends, alone(front.exact)); });
      double noise = 0;
      for (std::size_t i = 0; i < noises.size(); ++i)
        noise += noises[i] / std::max(signals[i], 1e-30) / static_cast<double>(noises.size());
      ranking.push_back({layer->label(), output, std::isfinite(noise) ? noise : HUGE_VAL});
    }
    progress.advance(++done, "");
  }
  std::ranges::stable_sort(ranking, std::greater(), &Damage::noise);
  return ranking;
}

}  // namespace bitflock
