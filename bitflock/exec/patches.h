#pragma once

#include "bitflock/graph/graph.h"

namespace bitflock {

/// What some of the outputs of a 2-D Conv read, or all of a Gemm's or MatMul's, as [groups,
/// outputs, filter's length], taps before channels.
at::Tensor patches_of(const Node& layer, const at::Tensor& input, at::IntArrayRef weights,
                      std::int64_t per_image = 128);

}  // namespace bitflock
