#pragma once

#include "bitflock/exec/fused/finisher.h"
#include "bitflock/exec/fused/simple_step.h"

namespace bitflock {

/// From the node's own inputs and its ending's scale; nothing if they do not suit its kernels.
using EndedCompute = std::optional<Value> (*)(const Node&, Inputs, const Ending&,
                                              const at::Tensor& scale);

/// The node with its ending, on a CPU; else null. Shapes and types show only as it runs, so it
/// falls back on the operator table.
std::unique_ptr<const Step> ended_step(const Node& node, Matcher& matcher, EndedCompute compute);

/// The node under the name of its integer step.
Node as_integer(Node node);

}  // namespace bitflock
