#pragma once

// Fused steps take an activation through the nearest cache a few rows at a time, as floats. These
// are the passes over such a block that they are made of.

#include <array>
#include <cstdint>
#include <functional>
#include <span>

namespace bitflock::kernels {

/// An activation as rows of its channels. It means (stored - zero_point) * scale if it is in bytes.
struct Rows {
  enum class Format : std::uint8_t { float32, bfloat16, bytes };

  void* data;
  Format format;
  std::int64_t channels;
  std::int64_t step;  // from one row to the next, in elements
  float zero_point = 0;
  float scale = 1;
};

/// Takes whole rows of a kernel's results while they are in the cache, and may change them.
using Sink = std::function<void(std::int64_t first_row, std::span<float> values)>;

void read_rows(const Rows& rows, std::int64_t first, std::int64_t count, float* to,
               std::int64_t to_step);
/// Values for bytes must be within their range.
void write_rows(std::span<const float> values, const Rows& rows, std::int64_t first);

// The other operands are at least as long as `values`.

void add_to(std::span<float> values, const float* terms);
void multiply_by(std::span<float> values, const float* factors);
void add_then_multiply(std::span<float> values, const float* terms, const float* factors);
void add_products(std::span<float> values, const float* left, const float* right);

using ByteTable = std::array<std::uint8_t, 256>;
void look_up(const ByteTable& table, std::span<const std::uint8_t> codes, std::uint8_t* results);

}  // namespace bitflock::kernels
