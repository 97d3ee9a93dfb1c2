#pragma once

// What a target that runs everything in integers needs to know of a float graph.

#include "bitflock/quant/options.h"
#include "bitflock/quant/precision.h"

namespace bitflock {

/// The results behind the last layers that can stay codes, such as a classifier's Softmax. Those
/// of decoding cannot: it cuts and joins values of very different ranges, such as boxes and scores.
TensorSet plain_ends(const Graph& graph);

/// The inner results of activations that run as one operator.
TensorSet inside_activations(const Graph& graph, bool only_gelu = false);

/// The operators in front of a layer that would run in float.
Names without_integer_kernel(const Graph& graph);

/// Spells each LayerNormalization with a mean, a difference and a division by the length. Its
/// variance would not fit a byte. The gain and the shift go into a layer that follows.
Graph with_unit_norms(Graph graph);

/// With quantizers where calibration would put them, to see whether the result can be written.
Graph with_any_scales(const Graph& graph, const Precisions& precisions, QuantOptions options);

}  // namespace bitflock
