#pragma once

// SiLU and HardSwish multiply a value by a gate, which is a function of that value. A channel's
// scale does not pass through them, so its range cannot be equalized. It can once the gate reads
// the value through a depthwise filter of one pixel, which undoes the scale. That costs an
// operator.

#include "bitflock/quant/corrections.h"
#include "bitflock/quant/precision.h"

namespace bitflock {

/// With such filters where they take away much of the model's error; nothing if they do so nowhere.
/// The result is still to be equalized.
std::optional<Graph> with_gate_filters(const Model& model, const Settings& settings,
                                       const CalibrationContext& context);

}  // namespace bitflock
