#pragma once

// One sample with maps or with two frames, as a part of a slice.

#include "bitflock/data/slices.h"

namespace bitflock {

/// Writes its `input`, and its `row` of the slice's targets, which have moved with it.
void add_moved_maps(const Samples& samples, const Pick& pick, const Preprocessing& how,
                    const Augmentation& augmentation, std::int64_t row, std::span<float> input,
                    Slice& slice);

/// Writes its `input`, and adds a scene with its maps as they are.
void add_plain_maps(const Samples& samples, std::int64_t index, const Preprocessing& how,
                    std::span<float> input, Slice& slice);

}  // namespace bitflock
