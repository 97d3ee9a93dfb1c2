#pragma once

// Passes over weights, which run once a step.

#include <span>

#include "bitflock/kernels/element.h"

namespace bitflock::kernels {

/// Rounds one filter to whole steps of `scale` within `range`, as codes and as real values.
void quantize_filter(std::span<const float> weights, float scale, CodeRange range,
                     std::span<std::int8_t> codes, std::span<float> values);

/// Copies `gradient` to `passed`, with zeros where a weight lies over half a step outside `range`,
/// and returns the gradient of the scale.
float quantize_filter_backward(std::span<const float> weights, float scale, CodeRange range,
                               std::span<const float> gradient, std::span<float> passed);

/// Moves weights 2i and 2i + 1 by equal amounts, until their sum is within +-`limit`.
void limit_pair_sums(std::span<float> weights, float limit);

void adamw(std::span<float> weights, std::span<const float> gradients, std::span<float> means,
           std::span<float> powers, AdamWStep step);

void sgd(std::span<float> weights, std::span<const float> gradients, std::span<float> velocities,
         SgdStep step);

}  // namespace bitflock::kernels
