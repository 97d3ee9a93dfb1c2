#pragma once

// Which layers a quantized model loses its accuracy in.

#include <functional>

#include "bitflock/quant/calibrate.h"

namespace bitflock {

struct Damage {
  std::string layer;   // its name
  std::string output;  // its first output
  double noise;        // at the model's ends, as a share of the signal's power
};

/// The error of the model with only one layer quantized as in `quantized`, for each: its input, its
/// weights and its result. The worst comes first.
std::vector<Damage> rank_layers(const Model& quantized, const Names& ends,
                                const PlainSlices& slices, Fleet& fleet, Progress& progress);

/// Percentages of whole images differ by rounding errors.
inline bool is_within(double drop, double most) { return drop <= most + 1e-9; }

struct Budget {
  double most_drop;
  std::int64_t ranking_images;
  /// How many points of its metric a finished graph has lost.
  std::function<double(const Graph&)> drop_of;
};

/// The finished graph, with as few layers raised from `precisions` as keep it within the budget.
/// Throws if only a float model would do.
Graph quantize_within(const Budget& budget, Calibration& calibration, const Precisions& precisions);

}  // namespace bitflock
