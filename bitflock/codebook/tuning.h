#pragma once

#include "bitflock/train/loop.h"

namespace bitflock {

/// Has each layer's parameters move in proportion to its filters, so that one rate suits any model.
void measure_in_own_sizes(Training& training);

/// Whether the `tuned` graph's outputs lie further from the `exact` model's than they did `before`.
bool is_worse(const Graph& tuned, const Graph& before, const Model& exact, const Names& outputs,
              const PlainSlices& slices, Fleet& fleet);

}  // namespace bitflock
