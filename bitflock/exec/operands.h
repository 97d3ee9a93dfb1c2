#pragma once

// Where an operator's inputs lie. Sizes and the like belong on the host, where reading them does
// not wait for a GPU, and all else goes where the activations are.

#include <span>

#include "bitflock/exec/autograd.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// How many of its first inputs the node computes on. It takes the others wherever they are.
std::size_t computed_inputs(const Node& node);

/// The tensors, with the first `count` on a GPU if any of those is.
Tensors on_one_device(std::span<const at::Tensor> tensors, std::size_t count = SIZE_MAX);

}  // namespace bitflock
