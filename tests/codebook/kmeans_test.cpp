#include "bitflock/codebook/kmeans.h"

#include "bitflock/fleet/transport.h"
#include "tests/support.h"

namespace bitflock {
namespace {

Clusters clusters_of(const at::Tensor& values, const at::Tensor& metric, KMeansOptions options,
                     int threads = 1) {
  Fleet fleet(lone_transport(), threads);
  return k_means({values.unsqueeze(0), metric.unsqueeze(0), at::ones({1, values.size(0)})}, options,
                 fleet);
}

at::Tensor misses_of(const Clusters& clusters, const at::Tensor& values) {
  return clusters.codewords.to(at::kFloat)
             .index_select(0, clusters.indices.flatten().to(at::kLong)) -
         values;
}

TEST(KMeans, FindsWellSeparatedCentres) {
  const at::Tensor values = noise({4, 4}, 1, 10).repeat({50, 1}) + noise({200, 4}, 2, 0.01);
  const Clusters found = clusters_of(values, at::eye(4), {4, 50, true, Key(0)});
  EXPECT_LT(misses_of(found, values).abs().max().item<float>(), 0.1);
}

TEST(KMeans, SpendsItsCodewordsWhereTheMetricCounts) {
  const at::Tensor values = noise({600, 2}, 3);
  const Clusters found =
      clusters_of(values, at::tensor({1.0F, 1e-4F}).diag(), {16, 20, false, Key(0)});
  const at::Tensor errors = misses_of(found, values).square().mean(0);
  EXPECT_LT(20 * errors[0].item<float>(), errors[1].item<float>());
}

TEST(KMeans, DoesNotDependOnTheThreads) {
  const at::Tensor values = noise({20000, 4}, 4);
  const auto on = [&](int threads) {
    return clusters_of(values, at::eye(4), {32, 3, true, Key(5)}, threads);
  };
  const Clusters alone = on(1);
  EXPECT_TRUE(alone.codewords.equal(on(3).codewords));
  EXPECT_TRUE(alone.indices.equal(on(2).indices));
}

}  // namespace
}  // namespace bitflock
