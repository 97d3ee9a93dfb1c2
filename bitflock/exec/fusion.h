#pragma once

#include "bitflock/exec/runtime.h"
#include "bitflock/exec/step.h"

namespace bitflock {

/// The graph's nodes as steps, in order. On the integer path a Conv, Add, MaxPool or
/// GlobalAveragePool between quantizers becomes one step on 8-bit codes, with its activation.
/// A float Conv takes its activation in too, unless a backward pass will follow.
Steps plan_steps(const Graph& graph, const Runtime& runtime, bool for_training);

/// Nothing unless the node is a Relu, or a Clip between constants.
std::optional<Bounds> bounds_of(const Graph& graph, const Node* node);

}  // namespace bitflock
