#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "bitflock/base/activity.h"
#include "bitflock/codebook/clustering.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/graph/flow.h"
#include "bitflock/graph/layers.h"
#include "bitflock/quant/walk.h"

namespace bitflock {
namespace {

struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
};

Statistics measure(Walk& walk, const Node& layer, const Graph& model, Feeds Walk::Front::* side,
                   Fleet& fleet) {
  const Walk::Part part(walk.part(model, walk.place_of(layer), {layer.outputs[0]}), fleet.lanes());
  const std::int64_t axis = channel_axis(model.constant(layer, 1));
  const auto sums_of = [&](const Walk::Front* front) {
    const at::Tensor output = part(front->*side)[0].movedim(axis, -1);
    const at::Tensor rows = output.reshape({-1, output.size(-1)}).to(at::kDouble);
    const at::Tensor sums = at::cat({rows.sum(0), rows.square().sum(0)}).cpu();
    std::vector values(sums.const_data_ptr<double>(), sums.const_data_ptr<double>() + sums.numel());
    values.push_back(static_cast<double>(rows.size(0)));
    return values;
  };
  at::Tensor total = at::zeros({1}, at::kDouble);
  for (auto fronts = walk.fronts().pointers(); !fronts.done();) {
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
  Walk walk(exact, network_outputs(exact.graph), slices, fleet);
  const Links links(walk.graph());
  progress.begin(kActivity, std::ssize(layers), 0);
  progress.count_in("layers");
  for (std::int64_t done = 0; const PlannedLayer& layer : layers) {
    progress.advance(done++, "");
    const Node* node = links.producer(layer.output);
    const std::string name = node == nullptr ? "" : own_bias(*node, walk.graph(), links);
    if (name.empty()) continue;
    walk.advance_exact(walk.place_of(*node));
    walk.advance_rounded(clustered, walk.place_of(*node));
    const Statistics wanted = measure(walk, *node, walk.graph(), &Walk::Front::exact, fleet);
    Statistics found = measure(walk, *node, clustered, &Walk::Front::rounded, fleet);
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
