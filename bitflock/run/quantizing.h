#pragma once

// From a workspace and its settings to what quant/ works with.

#include "bitflock/quant/damage.h"
#include "bitflock/run/workspace.h"

namespace bitflock {

/// Refuses bit widths and `quant.layers` that do not fit the target or the float model.
void check_precisions(const Workspace& work);

/// Says which settings a model that is quantized already cannot follow.
void note_what_stays(const Workspace& work, Progress& progress);

/// The bits of the graph if it is quantized, else those of the settings. A few narrow layers do not
/// count.
int usual_bits(const Graph& graph, const Settings& settings);

/// The workspace's float model, calibrated. `drop_of` serves `quant.max_drop`.
Graph calibrate(const Workspace& work, const std::function<double(const Graph&)>& drop_of,
                Fleet& fleet, Progress& progress);

/// The layers by their error: in a quantized model as it is, else in a quick calibration.
std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress);

/// So many of the training samples, or of those to score if there are none.
PlainSlices drawn_slices(const Workspace& work, std::int64_t count);

}  // namespace bitflock
