#pragma once

// Other spellings of a float model, which compute the same and quantize better or run faster.

#include "bitflock/quant/corrections.h"

namespace bitflock {

/// docs/targets.md lists them.
Graph respelled(const Model& model, const CalibrationContext& context);

}  // namespace bitflock
