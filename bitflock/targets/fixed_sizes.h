#pragma once

// For runtimes that compile a model for one size.

#include "bitflock/base/settings.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Whether its second axis, and not its last, holds the channels.
bool is_nchw(const Port& input);

/// A free batch size becomes 1, and an image's free sides become `data.size`. Refuses other free
/// axes.
Graph with_fixed_sizes(Graph graph, const Settings& settings);

}  // namespace bitflock
