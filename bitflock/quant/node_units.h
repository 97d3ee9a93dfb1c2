#pragma once

#include "bitflock/targets/target.h"

namespace bitflock {

/// For a runtime that takes a node in integers only as a unit with its quantizers. Each constant
/// operand gets one too, and where 8 and 16 bits meet in a node, it gets 16 on all sides.
Graph with_node_units(Graph graph, const Target& target);

}  // namespace bitflock
