#pragma once

#include <string>

#include "bitflock/fleet/fleet.h"
#include "bitflock/quant/insert.h"
#include "bitflock/train/task.h"

namespace bitflock {

struct CalibrationOptions {
  std::string calibrator = "mse";
  double percentile = 100;
  WeightOptions weights;

  static CalibrationOptions of(const Settings& settings);
};

/// The float model with batch normalization folded, and with quantizers whose ranges come from
/// these samples. One pass finds each tensor's extent, and a second counts into bins over it; both
/// merge exactly, so neither the order nor the number of samples costs anything.
Graph calibrate(const Model& model, const PlainSlices& slices, const CalibrationOptions& options,
                Fleet& fleet, Progress& progress);

}  // namespace bitflock
