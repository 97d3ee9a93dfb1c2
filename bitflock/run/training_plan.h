#pragma once

#include <cstdint>

#include "bitflock/train/loop.h"

namespace bitflock {

/// Where training starts from, which decides its defaults. The values key its random numbers.
enum class Start : std::uint8_t { scratch, pretrained, quantized, codebook, codec };

/// Whether training goes by the ratings of held-out images.
bool needs_judge(const Settings& settings);

/// Fills QAT's `train.lr` for few bits, which leave the weights much further to go.
void fill_rate_for_bits(Settings& settings, int bits);

/// Fills the `train.*` settings, and returns a training that lacks only its student, what trains
/// in it, and its teacher.
Training plan_training(Start start, Settings& settings, const Samples& samples,
                       const Preprocessing& how);

}  // namespace bitflock
