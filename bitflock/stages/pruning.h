#pragma once

// From a stage's context to what prune/ works with.

#include "bitflock/quant/step_work.h"
#include "bitflock/stages/stage.h"

namespace bitflock {

/// Refuses a model that cannot be pruned, and fills `prune.images`.
void resolve_pruning(StageContext& context);
Effort pruning_effort();

/// With each layer's parameters its own, so that they can be cut.
Graph prunable(const Graph& graph);

Sizes sizes_in(const StageContext& context, const Graph& graph);
/// For one of the workspace's samples. The graph is in float.
std::int64_t multiply_adds_in(const StageContext& context, const Graph& graph);

/// The smallest `prune.keep` that the stage's input can be given.
double least_keep(const StageContext& context);

}  // namespace bitflock
