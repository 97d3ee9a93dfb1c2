#pragma once

#include "bitflock/exec/step.h"

namespace bitflock {

/// Generalized divisive normalization on a CPU, from images, gamma as a 1x1 layer's weights, and
/// beta.
std::unique_ptr<const Step> gdn_step(Node node, bool inverse, const Runtime& runtime);

}  // namespace bitflock
