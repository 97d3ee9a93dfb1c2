#pragma once

// Which of the whole model's channels are left, so that the recovery can compare them.

#include "bitflock/prune/couplings.h"
#include "bitflock/train/features.h"

namespace bitflock {

/// After one more round.
KeptChannels narrowed(KeptChannels kept, const Couplings& couplings, const Sizes& sizes,
                      const std::vector<bool>& gone);

/// Between the rounds they travel as the graph's initializers, and so in its checkpoints.
Graph with_kept(Graph graph, const KeptChannels& kept);
KeptChannels take_kept(Graph& graph);

}  // namespace bitflock
