#pragma once

// An exact integer convolution for any CPU. It multiplies 16-bit pairs into 32-bit sums, whereas
// the 8-bit instructions of x86 CPUs without VNNI saturate.

#include <span>
#include <vector>

#include "bitflock/kernels/conv_shape.h"

namespace bitflock::kernels {

/// Weights in the order in which the convolution reads them. The image's size plays no part.
struct PackedFilters {
  std::vector<std::int16_t> values;
};

PackedFilters pack_filters(const ConvShape& shape, std::span<const std::int8_t> weights);

/// How many images to convolve in one call, if their sums are to be used while still in the cache.
std::int64_t images_at_once(const ConvShape& shape);

/// sums = convolution of (codes - zero_point), rounded to float once, at the end.
void integer_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                  const PackedFilters& filters, std::span<float> sums);

}  // namespace bitflock::kernels
