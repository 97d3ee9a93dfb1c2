#pragma once

#include <cstdint>

#include "bitflock/train/loop.h"

namespace bitflock {

/// Where training starts from, which decides its defaults. The values key its random numbers.
enum class Start : std::uint8_t { scratch, pretrained, quantized };

/// Fills the `train.*` settings, and returns a training that lacks only its student, what trains
/// in it, and its teacher.
Training plan_training(Start start, Settings& settings, const Samples& samples,
                       const Preprocessing& how);

}  // namespace bitflock
