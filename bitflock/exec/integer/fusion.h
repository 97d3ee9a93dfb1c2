#pragma once

#include "bitflock/exec/runtime.h"
#include "bitflock/exec/step.h"

namespace bitflock {

/// The graph's nodes as steps, in order. On the integer path a Conv, Add, MaxPool or
/// GlobalAveragePool between quantizers becomes one step on 8-bit codes, with its activation.
Steps plan_steps(const Graph& graph, const Runtime& runtime);

}  // namespace bitflock
