#pragma once

#include <map>

#include "bitflock/quant/placement.h"
#include "bitflock/quant/ranges.h"

namespace bitflock {

using Ranges = std::map<std::string, Extent>;

struct WeightOptions {
  bool per_channel = true;
  bool avoid_saturation = true;
};

/// Adds quantizers to the placed activations, and to the weights and biases of the layers that read
/// them. `ranges` has an entry for each tensor that owns a scale.
Graph insert_quantizers(Graph graph, const Placement& placement, const Ranges& ranges,
                        WeightOptions options);

/// The graph in float again, with the weights that it has now.
Graph remove_quantizers(Graph graph);

}  // namespace bitflock
