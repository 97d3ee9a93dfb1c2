#pragma once

// From a workspace and its settings to what quant/ works with.

#include "bitflock/quant/damage.h"
#include "bitflock/quant/mixed_precision.h"
#include "bitflock/stages/stage.h"

namespace bitflock {

/// For a stage that calibrates its input, unless that is quantized already.
void resolve_quantizing(StageContext& context);
std::vector<Effort> calibration_efforts();

/// The workspace's float model, calibrated. Layers are raised until any `judge` is content.
Judged calibrate(const Workspace& work, const std::function<Verdict(const Graph&)>& judge,
                 Fleet& fleet, Progress& progress);

/// By the target's table of costs; empty if it has none.
struct Latency {
  Metrics speedups;                  // over the float model, for each kind of CPU
  Json tables;                       // of where the time goes, as findings.json has them
  std::vector<double> milliseconds;  // for each of those kinds
};
Latency expected_latency(const Workspace& work, const Graph& graph, Fleet& fleet);

/// The layers by their error: in a quantized model as it is, else in a quick calibration.
std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress);

}  // namespace bitflock
