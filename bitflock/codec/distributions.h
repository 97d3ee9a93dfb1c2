#pragma once

// The entropy models' distributions. They use only arithmetic that IEEE 754 fixes to the last bit,
// so the same weights give the same tables on any machine.

#include "bitflock/codec/layout.h"

namespace bitflock {

double portable_exp(double x);
double logistic(double x);
/// The standard normal distribution's mass below x.
double normal_below(double x);

/// What one channel of the entropy bottleneck has learnt.
class BottleneckChannel {
 public:
  static std::vector<BottleneckChannel> all_of(const Graph& graph);

  /// The logit of the mass below x.
  [[nodiscard]] double logit(double x) const;
  /// Where it has this logit.
  [[nodiscard]] double quantile(double wanted) const;

 private:
  static constexpr std::size_t kWidth = 3;
  struct Layer {
    std::array<std::array<double, kWidth>, kWidth> matrix{};
    std::array<double, kWidth> bias{};
    std::array<double, kWidth> factor{};
  };

  std::array<Layer, kBottleneckLayers> layers_;
};

inline constexpr const char* kQuantiles = "entropy_bottleneck.quantiles";
/// With the quantiles at which the bottleneck's auxiliary loss is zero.
Graph with_fitted_quantiles(Graph graph);

}  // namespace bitflock
