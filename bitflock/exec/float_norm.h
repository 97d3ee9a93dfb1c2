#pragma once

#include "bitflock/exec/step.h"
#include "bitflock/kernels/batch_norm.h"

namespace bitflock {

/// A LiveBatchNorm without a switch, and the activation after it, in one step on the CPU. Its
/// backward pass keeps only the input.
std::unique_ptr<const Step> live_norm_step(Node node, kernels::Rectifier rectifier,
                                           const Runtime& runtime);

}  // namespace bitflock
