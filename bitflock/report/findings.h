#pragma once

// findings.json: what a stage's result does on a few of the scored images. One worker makes it.

#include "bitflock/stages/journal.h"

namespace bitflock {

Json findings_of(const Workspace& work, const Exhibit& exhibit, ThreadPool& threads);

/// Its "layers" and "ranges". Each slice has one sample.
Json look_into_layers(const Model& rounded, const Graph& exact, const PlainSlices& slices,
                      ThreadPool& threads);
}  // namespace bitflock
