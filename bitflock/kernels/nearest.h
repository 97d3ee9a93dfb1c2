#pragma once

// The inner loops of k-means.

#include <cstdint>
#include <span>

namespace bitflock::kernels {

/// The number of codewords is padded to a multiple of this, with infinite offsets.
inline constexpr std::int64_t kCodewordMultiple = 32;

/// For each row of `points`, the first k with the least offsets[k] + the row's product with column
/// k of `columns`, which has as many rows as a point has values.
void find_least(std::span<const float> points, std::span<const float> columns,
                std::span<const float> offsets, std::span<std::int32_t> found);

/// Adds each point, times its weight, to its row of `sums`, its weight to `masses`, and 1 to
/// `counts`.
void add_to_clusters(std::span<const float> points, std::span<const float> weights,
                     std::span<const std::int32_t> clusters, std::span<float> sums,
                     std::span<float> masses, std::span<float> counts);

}  // namespace bitflock::kernels
