#pragma once

#include "bitflock/quant/options.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

struct QatOptions {
  bool adamw;
  double rate;
  QuantOptions quant;
  std::int64_t range_steps = INT64_MAX;  // after which scales stay as they are
};

/// What trains in a quantized graph: weights, biases and, as in LSQ, scales. Each is measured in
/// units of its own range, since folding batch normalization leaves filters that differ by orders
/// of magnitude, and one learning rate must suit them all.
std::vector<Trainable> qat_trainables(const Graph& graph, const FrozenLayers& frozen,
                                      const QatOptions& options);

/// Filters share their codewords, so training cannot hold a codebook's pairs of weights to their
/// limit. This raises the scales of those that have passed it.
Graph with_safe_codebooks(Graph trained, const QuantOptions& options);

}  // namespace bitflock
