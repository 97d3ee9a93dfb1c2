#pragma once

// From a workspace and its settings to what quant/ works with.

#include "bitflock/quant/damage.h"
#include "bitflock/run/workspace.h"

namespace bitflock {

/// Refuses bit widths and `quant.layers` that do not fit the target or the float model.
void check_precisions(const Workspace& work);

/// Refuses the settings that a model which is quantized already cannot follow, or names them if
/// they are a recipe's.
void check_what_stays(const Workspace& work, Progress& progress);

/// The bits of the graph if it is quantized, else those of the settings. A few narrow layers do not
/// count.
int usual_bits(const Graph& graph, const Settings& settings);

/// The workspace's float model, calibrated. With a `judge`, layers are raised until that is
/// content.
Judged calibrate(const Workspace& work, const std::function<Verdict(const Graph&)>& judge,
                 Fleet& fleet, Progress& progress);

/// The layers by their error: in a quantized model as it is, else in a quick calibration.
std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress);

/// So many of the training samples, or of those to score if there are none.
PlainSlices drawn_slices(const Workspace& work, std::int64_t count);

}  // namespace bitflock
