#pragma once

// The outlines, masks and keypoints in COCO's JSON.

#include "bitflock/data/boxes/json_records.h"

namespace bitflock {

/// From an annotation.
void read_shapes(const JsonRecord& record, Shapes shapes, Object& object);

/// From a category, by names such as left_eye and right_eye. Empty if it has no such pair.
std::vector<std::int64_t> flipped_keypoints_of(const JsonRecord& record);

}  // namespace bitflock
