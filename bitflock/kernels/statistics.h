#pragma once

#include <span>

#include "bitflock/kernels/element.h"

namespace bitflock::kernels {

/// The smallest interval that holds zero and all values; infinite if any value is not finite.
Extent extent_with_zero(std::span<const float> values);

/// Counts the values other than zero into equal bins over `extent`, which must hold them all.
void count_nonzero_into_bins(std::span<const float> values, Extent extent,
                             std::span<std::int64_t> bins);

}  // namespace bitflock::kernels
