#include "bitflock/kernels/exact_product.h"

#include <algorithm>
#include <array>
#include <bit>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/exact_product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int16_t;
using std::int32_t;
using std::int64_t;

// These are plain loops, which the compiler turns into each target's widening products.

int normalize_values(std::span<const int32_t> values, std::span<int16_t> scaled) {
  std::uint64_t power = 0;
  for (const int32_t value : values) power += static_cast<std::uint64_t>(int64_t{value} * value);
  const int exponent = (static_cast<int>(std::bit_width(power)) + 1) / 2 - 15;
  const int down = std::max(exponent, 0);
  const int32_t up = 1 << std::max(-exponent, 0);
  const int32_t half = (1 << down) / 2;
  // Rounding adds at most 128 to the length, which leaves a product's sums below 2^31.
  for (std::size_t i = 0; i < values.size(); ++i)
    scaled[i] = static_cast<int16_t>(std::min((values[i] * up + half) >> down, 32767));
  return exponent;
}

template <int Rows, int Filters>
HWY_INLINE void multiply_tile(const int16_t* rows, const int16_t* filters, int64_t length,
                              int32_t* sums, int64_t row_step) {
  std::array<std::array<int32_t, Filters>, Rows> tile{};
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int f = 0; f < Filters; ++f)
        tile[r][f] += rows[r * length + i] * filters[f * length + i];
    }
  }
  for (int r = 0; r < Rows; ++r) std::ranges::copy(tile[r], sums + r * row_step);
}

template <int Filters>
HWY_INLINE void multiply_rows(std::span<const int16_t> rows, const int16_t* filters, int64_t length,
                              int32_t* sums, int64_t row_step) {
  const int64_t count = std::ssize(rows) / length;
  int64_t r = 0;
  for (; r + 3 <= count; r += 3)
    multiply_tile<3, Filters>(&rows[r * length], filters, length, sums + r * row_step, row_step);
  for (; r < count; ++r)
    multiply_tile<1, Filters>(&rows[r * length], filters, length, sums + r * row_step, row_step);
}

void multiply_exactly(std::span<const int16_t> rows, std::span<const int16_t> filters,
                      int64_t length, std::span<int32_t> sums) {
  const int64_t count = std::ssize(filters) / length;
  int64_t f = 0;
  for (; f + 4 <= count; f += 4)
    multiply_rows<4>(rows, &filters[f * length], length, &sums[f], count);
  for (; f < count; ++f) multiply_rows<1>(rows, &filters[f * length], length, &sums[f], count);
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(normalize_values);
HWY_EXPORT(multiply_exactly);

int normalize(std::span<const std::int32_t> values, std::span<std::int16_t> scaled) {
  return HWY_DYNAMIC_DISPATCH(normalize_values)(values, scaled);
}

void exact_product(std::span<const std::int16_t> rows, std::span<const std::int16_t> filters,
                   std::int64_t length, std::span<std::int32_t> sums) {
  HWY_DYNAMIC_DISPATCH(multiply_exactly)(rows, filters, length, sums);
}

}  // namespace bitflock::kernels
#endif
