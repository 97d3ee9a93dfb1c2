#pragma once

#include "bitflock/exec/runtime.h"
#include "bitflock/exec/step.h"

namespace bitflock {

/// Whether one of our kernels takes a float Conv with such weights.
bool suits_float_conv(const Node& node, at::IntArrayRef weights, const Runtime& runtime,
                      bool for_training);

/// Inputs: those of the Conv, whose weights and bias do not depend on images. Its weights are
/// packed once. `bounds` have no backward pass.
std::unique_ptr<const Step> float_conv_step(Node node, Bounds bounds, const Runtime& runtime);

}  // namespace bitflock
