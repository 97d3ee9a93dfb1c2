#pragma once

// findings.json: what a stage's result does on a few of the scored images. One worker makes it.

#include "bitflock/run/report.h"
#include "bitflock/run/workspace.h"

namespace bitflock {

/// `result` is the working graph. If it is compressed, `exact` is a float model with its channels.
Json findings_of(const Workspace& work, const Graph& result, const std::optional<Graph>& exact,
                 Lanes& lanes);

// Its parts.

/// "layers" and "ranges". Each slice has one sample.
Json look_into_layers(const Model& rounded, const Graph& exact, const PlainSlices& slices,
                      Lanes& lanes);
/// "samples", and for a codec "curves".
Json show_samples(const Workspace& work, const Model& model, const PlainSlices& slices,
                  Lanes& lanes);

}  // namespace bitflock
