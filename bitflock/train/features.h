#pragma once

// Layer-wise distillation: a student follows its teacher inside the network too.

#include <span>

#include "bitflock/exec/autograd.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// For tensors of a teacher: an axis, counted from the last, and the places along it that its
/// pruned student still has.
using KeptChannels = std::map<std::string, std::pair<std::int64_t, Ints>>;

/// Tensors that mean the same in two graphs, pair by pair.
struct Features {
  Names of_student;
  Names of_teacher;

  /// Some of the places where both graphs' branches join, which end their blocks. Calibration
  /// rescales no channel there.
  static Features shared_by(const Graph& student, const Graph& teacher);
};

/// Each tensor's error relative to the power of its teacher's: their mean, summed over the images.
at::Tensor relative_error(std::span<const at::Tensor> tensors,
                          std::span<const at::Tensor> teachers);

void keep_channels(at::Tensor& tensor, const std::string& name, const KeptChannels& kept);

}  // namespace bitflock
