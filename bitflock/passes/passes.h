#pragma once

// General rewrites of a graph. None of them changes what it computes.

#include <functional>

#include "bitflock/graph/graph.h"

namespace bitflock {

inline constexpr std::int64_t kOldestOpset = 7;

/// The working graph of a file: checked, at the working opset, with constants folded, and with
/// Q/DQ nodes turned into quantizers. Errors call the model `source`.
Graph import_graph(Graph graph, const std::string& source);

/// Spells old operators as the working opset does.
Graph upgrade_opset(Graph graph);

/// Computes the nodes that depend on no input, and drops those that only pass a tensor on.
/// Nothing that depends on an input's size is folded, so dynamic sizes stay dynamic.
Graph fold_constants(Graph graph);

/// Merges each BatchNormalization into the Conv or Gemm before it, where nothing else reads that.
Graph fold_batch_norm(Graph graph);

/// Makes the chosen BatchNormalization nodes use the statistics of each slice.
Graph make_batch_norm_live(Graph graph, const std::function<bool(const Node&)>& chosen);

/// Standard ONNX: quantizers become Q/DQ pairs and integer weights.
Graph freeze(Graph graph);

/// The reverse of `freeze` for quantizers. Q/DQ nodes that it cannot express stay as they are.
Graph thaw(Graph graph);

}  // namespace bitflock
