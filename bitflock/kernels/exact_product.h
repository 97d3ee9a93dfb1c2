#pragma once

// Products of 16-bit integers, whose 32-bit sums are the same on every CPU.

#include <cstdint>
#include <span>

namespace bitflock::kernels {

/// Scales the values by a power of two, so that their Euclidean length is below 2^15, and returns
/// the exponent that takes them back. No sum of products of two such vectors can then overflow.
/// There are fewer than 2^16 values, each within 2^24.
int normalize(std::span<const std::int32_t> values, std::span<std::int16_t> scaled);

/// sums[r][f] is row r times filter f, each of this length.
void exact_product(std::span<const std::int16_t> rows, std::span<const std::int16_t> filters,
                   std::int64_t length, std::span<std::int32_t> sums);

}  // namespace bitflock::kernels
