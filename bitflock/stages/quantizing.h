#pragma once

// From a workspace and its settings to what quant/ works with.

#include "bitflock/quant/damage.h"
#include "bitflock/stages/stage.h"

namespace bitflock {

/// For a stage that calibrates its input, unless that is quantized already.
void resolve_quantizing(StageContext& context);
std::vector<Effort> calibration_efforts();

/// The workspace's float model, calibrated. Layers are raised until any `judge` is content.
Judged calibrate(const Workspace& work, const std::function<Verdict(const Graph&)>& judge,
                 Fleet& fleet, Progress& progress);

/// The layers by their error: in a quantized model as it is, else in a quick calibration.
std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress);

}  // namespace bitflock
