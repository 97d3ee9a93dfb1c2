#pragma once

#include "bitflock/exec/fused/ending.h"

namespace bitflock {

/// On a CPU, with the inputs of `LayerInput`. It has one group, or is depthwise.
std::unique_ptr<const Step> float_conv_step(Node node, const Ending& ending,
                                            const Runtime& runtime);

}  // namespace bitflock
