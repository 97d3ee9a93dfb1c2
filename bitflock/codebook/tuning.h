#pragma once

#include "bitflock/train/loop.h"

namespace bitflock {

/// Has each layer's parameters move in proportion to its filters, so that one rate suits any model.
void measure_in_own_sizes(Training& training);

/// Whether the `tuned` graph follows the `exact` model less well than it did `before`.
bool is_worse(const Graph& tuned, const Graph& before, const Model& exact, const Losses& task,
              const PlainSlices& slices, Fleet& fleet);

}  // namespace bitflock
