#pragma once

#include "bitflock/tasks/dense/dense_head.h"

namespace bitflock {

/// Summed over the pixels at which the `targets`, as a slice holds them, are known.
at::Tensor dense_loss(const DenseHead& head, const at::Tensor& output, const at::Tensor& targets);

}  // namespace bitflock
