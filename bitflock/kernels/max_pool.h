#pragma once

#include <span>

#include "bitflock/kernels/conv_shape.h"
#include "bitflock/kernels/element.h"

namespace bitflock::kernels {

/// A window's winning tap is kept in a byte.
inline constexpr std::int64_t kMostPoolTaps = 256;

/// The largest code of each window, and the first tap that holds it.
void max_pool(const ConvShape& shape, std::span<const std::uint8_t> codes,
              std::span<std::uint8_t> largest, std::span<std::uint8_t> winners);

void max_pool_backward(const ConvShape& shape, std::span<const std::uint8_t> winners,
                       std::span<const float> output_gradient, std::span<float> input_gradient);
void max_pool_backward(const ConvShape& shape, std::span<const std::uint8_t> winners,
                       std::span<const Bfloat16> output_gradient,
                       std::span<Bfloat16> input_gradient);

}  // namespace bitflock::kernels
