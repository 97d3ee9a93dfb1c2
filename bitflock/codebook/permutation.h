#pragma once

#include "bitflock/codebook/plan.h"
#include "bitflock/data/slices.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/train/model.h"

namespace bitflock {

/// The plan's graph, with its channels in the order in which its blocks are easiest to cluster. It
/// computes what it did, which is checked on the `probe`'s first slice.
Graph permute_channels(const CodebookPlan& plan, const Runtime& runtime, const PlainSlices& probe,
                       Key key, Fleet& fleet, Progress& progress);

}  // namespace bitflock
