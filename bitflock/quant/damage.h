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

struct Verdict {
  bool is_good = true;
  bool is_tolerable = true;  // if nothing good can be had
  double distance = 0;       // from the float model, in any unit
  std::string text;
};

struct Judged {
  Graph graph;
  Verdict verdict;
};

struct Budget {
  std::string setting;  // that asks for it
  std::int64_t ranking_images;
  PartsOf parts;
  std::function<Verdict(const Graph&)> judge;
};

/// The finished graph, with as few layers raised from `precisions` as make it good. If only a float
/// model would be, it is the first that was tolerable, or else the nearest.
Judged quantize_within(const Budget& budget, Calibration& calibration,
                       const Precisions& precisions);

}  // namespace bitflock
