#pragma once

#include "bitflock/prune/couplings.h"

namespace bitflock {

/// Of convolutions and matrix products, for one sample.
std::int64_t multiply_adds(const Graph& graph, const Sizes& sizes);

struct Choice {
  std::vector<bool> gone;      // by unit
  std::int64_t multiply_adds;  // that are left
};

/// The units with the least `effects` for their cost, until at most `budget` multiply-adds are left
/// or no more can go. Widths become a `multiple` of so many channels, or with 0 of 4 to 16.
Choice choose_units(const Graph& graph, const Sizes& sizes, const Couplings& couplings,
                    const std::vector<double>& effects, std::int64_t budget, std::int64_t multiple);

/// Of the multiply-adds, once all that can go has gone.
double least_share(const Graph& graph, const Sizes& sizes, std::int64_t multiple);

}  // namespace bitflock
