#pragma once

#include "bitflock/graph/graph.h"

namespace bitflock {

/// An attribute of a 1x1 Conv whose maps always have this height and width, which spares its
/// spelling as a product the nodes that would ask for them. No file has it.
inline constexpr const char* kFixedSides = "fixed_sides";

/// The part of `freeze` for what is flagged kAsFloat, kAsProduct or kAsSums, and its reverse.
Graph spell_flagged_layers(Graph graph);
Graph flag_spelled_layers(Graph graph);

}  // namespace bitflock
