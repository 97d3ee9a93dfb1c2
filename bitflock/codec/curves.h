#pragma once

#include <optional>
#include <vector>

namespace bitflock {

struct RatePoint {
  double bpp;
  double decibels;
};

/// Bjontegaard's mean difference in rate at equal quality, in percent, over the qualities that both
/// curves reach; nothing if there are none. Curves are piecewise cubic, and one may be a point.
std::optional<double> bd_rate(const std::vector<RatePoint>& curve,
                              const std::vector<RatePoint>& anchor);

}  // namespace bitflock
