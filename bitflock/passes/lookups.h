#pragma once

// Codebooks as ONNX nodes: Gather, Reshape, a Mul if there is a gain, and a Transpose if the
// filters do not come first.

#include <span>

#include "bitflock/graph/graph.h"

namespace bitflock {

/// The initializers that some weights are looked up from. `gain` may be empty.
struct Lookup {
  std::string weights;
  std::string codewords;
  std::string gain;
};

/// For training: replaces those of these initializers that have a codebook by its nodes.
std::vector<Lookup> insert_lookups(Graph& graph, const Names& weights);

/// For a file: replaces all of them, with narrow codewords and indices.
Graph store_lookups(Graph graph);
/// What a file then spends on so many indices.
std::int64_t stored_index_bytes(std::int64_t count, std::int64_t codewords);
/// And on all of a codebook's values.
std::int64_t stored_bytes(const Codebook& codebook);

/// Finds the codebooks among nodes that have just been `folded` into initializers.
void note_codebooks(Graph& graph, std::span<const Node> folded);

}  // namespace bitflock
