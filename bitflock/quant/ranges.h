#pragma once

// Choosing an activation's range from its histogram.

#include <vector>

#include "bitflock/kernels/statistics.h"

namespace bitflock {

using kernels::Extent;

struct Histogram {
  static constexpr std::int64_t kBins = 4096;

  Extent extent;                     // holds zero; fixed before counting starts
  std::vector<std::int64_t> counts;  // equal bins over the extent, without the exact zeros
  std::int64_t zeros = 0;
  /// What the activation that reads the values makes of each edge of a bin, if there is one. An
  /// error then counts by what is left of it behind that.
  std::vector<double> response;

  /// Without the empty bins at its ends, as far as they lie beyond zero.
  [[nodiscard]] Histogram trimmed() const;
};

/// Leaves (100 - percentile)% of all values outside, at each end that has a tail.
Extent percentile_range(const Histogram& histogram, double percentile);

/// The range of least squared error from clipping and rounding to `levels` levels.
Extent mse_range(const Histogram& histogram, int levels);

/// Of these steps for the codes `low` to `high` around zero, the one of least squared error.
double mse_step(const Histogram& histogram, std::int64_t low, std::int64_t high,
                const std::vector<double>& steps);

/// The range whose rounded distribution has the least KL divergence from the clipped one.
Extent entropy_range(const Histogram& histogram, int levels);

}  // namespace bitflock
