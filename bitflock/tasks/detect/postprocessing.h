#pragma once

// What a detector's own graph does with its candidates: NMS, or a choice of the best.

#include "bitflock/tasks/detect/suppression.h"

namespace bitflock {

/// The thresholds by which we find the boxes that it gives. Nothing unless its candidates are
/// marked.
std::optional<Thresholds> built_in_thresholds(const Graph& graph);

/// Makes it fit candidates that have changed from one head's to another's.
void refit_postprocessing(Graph& graph, const Head& before, const Head& after);

}  // namespace bitflock
