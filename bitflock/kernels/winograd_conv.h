#pragma once

// A float convolution by Winograd's F(4x4, 3x3), for any CPU. `suits_winograd` must hold.

#include <vector>

#include "bitflock/kernels/conv_shape.h"
#include "bitflock/kernels/matrix_product.h"
#include "bitflock/kernels/rows.h"

namespace bitflock::kernels {

/// One for each position of a transformed tile. They take four times the room of the weights.
using WinogradFilters = std::vector<PackedMatrix>;

WinogradFilters winograd_filters(const ConvShape& shape, std::span<const float> weights);

/// `input` is in float32.
void winograd_conv(const ConvShape& shape, const Rows& input, const WinogradFilters& filters,
                   const Sink& sink);

}  // namespace bitflock::kernels
