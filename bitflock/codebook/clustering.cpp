#include "bitflock/codebook/clustering.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/ones.h>

#include "bitflock/graph/codebooks.h"

namespace bitflock {
namespace {

// Inputs that the samples never showed still count a little.
at::Tensor damped(const at::Tensor& covariance) {
  constexpr double kDamping = 0.03;
  const at::Tensor identity = at::eye(covariance.size(1));
  const auto usual = covariance.diagonal(0, 1, 2).mean().item<double>();
  if (!std::isfinite(usual) || usual <= 0) return identity.expand_as(covariance);
  return (covariance / usual).to(at::kFloat) + identity * kDamping;
}

}  // namespace

std::pair<at::Tensor, at::Tensor> filters_to_cluster(const Graph& graph,
                                                     const PlannedLayer& layer) {
  const at::Tensor filters = filters_of(graph.initializers.at(layer.weights), layer.axis);
  if (!layer.has_gain) return {filters, {}};
  const at::Tensor lengths = filters.to(at::kDouble).square().sum(1).sqrt();
  return {(filters / lengths.clamp_min(1e-300).unsqueeze(1)).to(at::kFloat),
          lengths.to(at::kFloat)};
}

Codebook cluster_layer(const Graph& graph, const PlannedLayer& layer, const at::Tensor& covariance,
                       const KMeansOptions& options, Fleet& fleet) {
  const auto [filters, lengths] = filters_to_cluster(graph, layer);
  const std::int64_t length = layer.size.length;
  const std::int64_t places = layer.filter_length / length;
  const std::int64_t groups = covariance.defined() ? covariance.size(0) / places : 1;
  at::Tensor weights = at::ones({layer.filters});
  if (covariance.defined() && lengths.defined())
    weights = (lengths / lengths.max().clamp_min(1e-30)).square().clamp_min(1e-6);
  const Blocks blocks{
      filters.view({groups, -1, places, length}).transpose(1, 2).flatten(0, 1).contiguous(),
      covariance.defined() ? damped(covariance) : at::eye(length).expand({places, length, length}),
      weights.view({groups, 1, -1}).expand({groups, places, -1}).flatten(0, 1)};
  const Clusters clusters = k_means(blocks, options, fleet);
  return {clusters.codewords,
          clusters.indices.view({groups, places, -1}).transpose(1, 2).flatten().contiguous(),
          lengths, layer.axis};
}

}  // namespace bitflock
