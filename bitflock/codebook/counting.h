#pragma once

// Sizes as the papers count them: indices at their bits, 16-bit codewords, 4 bytes for any other
// parameter, and nothing for the graph or for running statistics.

#include "bitflock/graph/graph.h"

namespace bitflock {

/// Of one initializer, with or without a codebook.
std::int64_t counted_bytes(const Graph& graph, const std::string& weights);
std::int64_t counted_bytes(const Graph& graph);

/// The papers' MB has 2^20 bytes.
inline double papers_megabytes(std::int64_t bytes) { return static_cast<double>(bytes) / 0x1p20; }

}  // namespace bitflock
