#pragma once

#include "bitflock/exec/step.h"

namespace bitflock {

bool suits_transposed_conv(const Node& node, at::IntArrayRef weights, const Runtime& runtime);

/// A ConvTranspose in bfloat16. It is a Conv's passes, with forward and backward changing places.
std::unique_ptr<const Step> transposed_conv_step(Node node, const Runtime& runtime);

}  // namespace bitflock
