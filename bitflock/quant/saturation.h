#pragma once

// On x86 CPUs without VNNI, runtimes multiply two neighbouring weights by their 8-bit inputs and
// add the products in 16 bits, which silently saturates. That cannot happen while the two weights
// add up to at most 128, and keeping them so costs far less precision than giving up the eighth
// bit.

#include "bitflock/targets/target.h"

namespace bitflock {

inline constexpr int kMostPairSum = 128;

/// Depthwise convolutions are computed in wider sums.
bool can_saturate(const Node& layer, const at::Tensor& weights, const Target& target);

/// Whether the runtime pairs weights as they lie along a filter. If not, each must stay within 64.
bool knows_pairs(const Node& layer, const at::Tensor& weights, const Target& target);

/// Whether the codes of the layer's weight quantizer keep to the limit.
bool is_safe(const Node& layer, const Graph& graph, const Node& quantizer, const Target& target);

/// For each filter along `axis`, the smallest scale at which no pair of its weights is too large.
at::Tensor smallest_safe_scales(const at::Tensor& weights, std::int64_t axis);

/// Moves the pairs that are too large at `scale` back to the limit, in place.
void limit_pairs(const at::Tensor& weights, const at::Tensor& scale, std::int64_t axis);

}  // namespace bitflock
