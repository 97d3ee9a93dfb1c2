#pragma once

// A detector's tally has, for each view, what was found and what is there. Masks and keypoints are
// compared where they are found, and only their overlaps are kept.

#include "bitflock/tasks/detect/suppression.h"
#include "bitflock/train/task.h"

namespace bitflock {

void add_to_tally(Tally& tally, const Head& head, Sighting found, Objects truths);

/// `classes` may be empty.
Metrics detection_metrics(const Tally& total, const Head& head, const Thresholds& thresholds,
                          const Names& classes);

}  // namespace bitflock
