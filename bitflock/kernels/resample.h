#pragma once

// The two passes of resizing an 8-bit image, in Pillow's fixed point.

#include <cstdint>
#include <span>
#include <vector>

namespace bitflock::kernels {

inline constexpr int kResampleBits = 22;

/// The source pixels behind each resized pixel, along one axis.
struct Resampling {
  std::vector<std::int64_t> firsts;
  std::vector<std::int64_t> counts;
  std::int64_t most = 0;              // of the counts
  std::vector<std::int32_t> weights;  // [resized pixels][most]
};

/// Rows of `width` pixels, with one or three channels.
void resample_across(const Resampling& how, std::int64_t channels, std::int64_t width,
                     std::span<const std::uint8_t> rows, std::span<std::uint8_t> resized);

/// Rows of `row_size` bytes. The first is the one that `how` begins with.
void resample_down(const Resampling& how, std::int64_t row_size, std::span<const std::uint8_t> rows,
                   std::span<std::uint8_t> resized);

}  // namespace bitflock::kernels
