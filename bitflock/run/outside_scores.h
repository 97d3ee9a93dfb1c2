#pragma once

#include "bitflock/run/workspace.h"

namespace bitflock {

/// The metrics of the workspace's model, with an OutsideRuntime running its file. A float original
/// still runs here.
Metrics score_outside(const Workspace& work, Fleet& fleet, Progress& progress);

}  // namespace bitflock
