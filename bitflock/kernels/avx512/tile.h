#pragma once

// The one product inside every dense convolution, forward and backward.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace bitflock::kernels::avx512 {

inline constexpr std::int64_t kTileRows = 8;
inline constexpr std::int64_t kTileVectors = 3;  // 24 of the 32 registers hold sums

/// What a word of four bytes holds.
enum class Words : std::uint8_t {
  unsigned_left,  // four bytes, whose partners on the right are signed
  unsigned_right,
  bfloat16,
  float32
};

/// Distances in bytes from each of a tile's rows and vectors.
struct Term {
  std::int64_t left;
  std::int64_t right;
};

struct Tile {
  std::array<const std::byte*, kTileRows> left;
  std::array<const std::byte*, kTileVectors> right;
  std::int64_t vectors;
  /// Integers for bytes, else floats.
  alignas(64) std::int32_t sums[kTileVectors][kTileRows][16];
};

/// sums[v][r][lane] = the sum over the terms of dot(word at left[r], lane's word at right[v]).
void multiply(Words words, std::span<const Term> terms, Tile& tile);

/// How many of so many vectors the next tile takes. It avoids leaving a single one.
constexpr std::int64_t vectors_for_tile(std::int64_t left) {
  return left == kTileVectors + 1 ? 2 : std::min(left, kTileVectors);
}

}  // namespace bitflock::kernels::avx512
