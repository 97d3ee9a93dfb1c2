#pragma once

#include "bitflock/quant/corrections.h"

namespace bitflock {

/// How much of the error that the task allows each quantizer would cause on its own.
struct Sensitivity {
  std::map<std::string, double> activations;
  std::map<std::string, double> weights;  // by their layer's first output
};

/// Of the quantizers in `twin`. One backward pass from the task's stakes tells how any change of a
/// tensor moves them, so the time does not grow with the number of quantizers.
Sensitivity sensitivity_of(const Model& exact, const Graph& twin, std::int64_t images,
                           const CalibrationContext& context);

}  // namespace bitflock
