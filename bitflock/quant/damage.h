#pragma once

// Which layers a quantized model loses its accuracy in.

#include "bitflock/quant/calibrate.h"

namespace bitflock {

struct Damage {
  std::string layer;   // its name
  std::string output;  // its first output
  double noise;        // at the model's ends: the mean of its shares of their parts' power
};

/// From a model's ends to the pieces whose errors count alike.
using PartsOf = std::function<Tensors(const Tensors&)>;

/// The error of the model with only one layer quantized as in `quantized`, for each: its input, its
/// weights and its result. The worst comes first.
std::vector<Damage> rank_layers(const Model& quantized, const Names& ends, const PartsOf& parts,
                                const PlainSlices& slices, Fleet& fleet, Progress& progress);

}  // namespace bitflock
