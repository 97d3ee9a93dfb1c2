#pragma once

#include <vector>

#include "bitflock/train/trainable.h"

namespace bitflock {

struct QatOptions {
  bool adamw;
  double rate;
  bool avoid_saturation;
};

/// What trains in a quantized graph: weights, biases and scales. Each is measured in units of its
/// own range, since folding batch normalization leaves filters that differ by orders of magnitude,
/// and one learning rate must suit them all.
std::vector<Trainable> qat_trainables(const Graph& graph, const FrozenLayers& frozen,
                                      QatOptions options);

}  // namespace bitflock
