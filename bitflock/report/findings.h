#pragma once

// findings.json: what a stage's result does on a few of the scored images. One worker makes it.

#include "bitflock/workspace/workspace.h"

namespace bitflock {

/// `result` is the working graph. If it is compressed, `exact` is a float model with its channels.
Json findings_of(const Workspace& work, const Graph& result, const std::optional<Graph>& exact,
                 ThreadPool& threads);

/// Its "layers" and "ranges". Each slice has one sample.
Json look_into_layers(const Model& rounded, const Graph& exact, const PlainSlices& slices,
                      ThreadPool& threads);
}  // namespace bitflock
