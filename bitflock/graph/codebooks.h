#pragma once

// A working graph holds a codebook layer's weights in full, with their codebook beside them. So a
// pass needs to know nothing of codebooks: one holds for as long as the weights are its own, but
// for a factor on each filter.

#include "bitflock/graph/graph.h"

namespace bitflock {

/// The weights as [filters, a filter's length].
at::Tensor filters_of(const at::Tensor& weights, std::int64_t axis);

/// The codebook of this initializer, with the gain that it needs now, if it still holds.
std::optional<Codebook> codebook_of(const Graph& graph, const std::string& weights);
/// Gives the initializer this codebook, and the values that it spells.
void set_codebook(Graph& graph, const std::string& weights, Codebook codebook);

/// Whether 16-bit floats hold these values exactly.
bool fits_halves(const at::Tensor& values);
/// The nearest 16-bit floats, unless the values lie outside their range.
at::Tensor rounded_to_halves(const at::Tensor& values);
/// What an index needs.
std::int64_t index_bits(std::int64_t codewords);

/// For checkpoints: all of a working graph, codebooks too.
std::string pack_graph(Graph graph);
Graph unpack_graph(const std::string& bytes, const std::string& source);

}  // namespace bitflock
