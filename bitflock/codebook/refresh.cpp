#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "bitflock/base/activity.h"
#include "bitflock/codebook/clustering.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/quant/activation_cache.h"

namespace bitflock {
namespace {

struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
};

Statistics measure(ActivationCache& cache, const Node& layer, const Graph& model,
                   Feeds ActivationCache::Front::* side, Fleet& fleet) {
  const ActivationCache::Part part(cache.part(model, cache.place_of(layer), {layer.outputs[0]}),
                                   fleet.threads());
  const std::int64_t axis = channel_axis(model.constant(layer, 1));
  const auto sums_of = [&](const ActivationCache::Front* front) {
    const at::Tensor output = part(front->*side)[0].movedim(axis, -1);
    const at::Tensor rows = output.reshape({-1, output.size(-1)}).to(at::kDouble);
    const at::Tensor sums = at::cat({rows.sum(0), rows.square().sum(0)}).cpu();
    std::vector values(sums.const_data_ptr<double>(), sums.const_data_ptr<double>() + sums.numel());
    values.push_back(static_cast<double>(rows.size(0)));
    return values;
  };
  at::Tensor total = at::zeros({1}, at::kDouble);
  for (auto fronts = cache.fronts().pointers(); !fronts.done();) {
    for (const std::vector<double>& sums : fleet.gather(fronts.next(), sums_of))
      total = total + at::tensor(sums, at::kDouble);
  }
  const at::Tensor moments = (total.slice(0, 0, -1) / total[-1]).view({2, -1});
  return {moments[0], (moments[1] - moments[0].square()).clamp_min(0)};
}

}  // namespace

Graph refresh_statistics(const Model& exact, Graph clustered,
                         const std::vector<PlannedLayer>& layers, const PlainSlices& slices,
                         Fleet& fleet, Progress& progress) {
  constexpr const char* kActivity = "refreshing statistics";
  constexpr double kMostFactor = 4;
  set_activity(kActivity);
  ActivationCache cache(exact, network_outputs(exact.graph), slices, fleet);
  const Links links(cache.graph());
  progress.begin(kActivity, std::ssize(layers), 0);
  progress.count_in("layers");
  for (std::int64_t done = 0; const PlannedLayer& layer : layers) {
    progress.advance(done++, "");
    const Node* node = links.producer(layer.output);
    const std::string name = node == nullptr ? "" : own_bias(*node, cache.graph(), links);
    if (name.empty()) continue;
    cache.advance_exact(cache.place_of(*node));
    cache.advance_rounded(clustered, cache.place_of(*node));
    const Statistics wanted =
        measure(cache, *node, cache.graph(), &ActivationCache::Front::exact, fleet);
    Statistics found = measure(cache, *node, clustered, &ActivationCache::Front::rounded, fleet);
    at::Tensor& bias = clustered.initializers.at(name);
    if (layer.has_gain && node->op != "MatMul" && links.sole_reader(layer.weights) != nullptr) {
      // A channel that hardly varies has no spread to go by.
      const at::Tensor varies = found.variance > found.mean.square() * 1e-6;
      const at::Tensor factor = at::where(varies, (wanted.variance / found.variance).sqrt(), 1.0)
                                    .clamp(1 / kMostFactor, kMostFactor);
      Codebook codebook = clustered.codebooks.at(layer.weights);
      codebook.gain = (codebook.gain * factor).to(at::kFloat);
      set_codebook(clustered, layer.weights, std::move(codebook));
      found.mean = (found.mean - bias) * factor + bias;
    }
    bias = (bias + wanted.mean - found.mean).to(at::kFloat);
  }
  progress.advance(std::ssize(layers), "");
  return clustered;
}

}  // namespace bitflock
