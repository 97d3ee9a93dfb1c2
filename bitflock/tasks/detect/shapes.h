#pragma once

// The masks and keypoints of candidates, and how like those of labels they are.

#include "bitflock/data/slices.h"
#include "bitflock/tasks/detect/head.h"

namespace bitflock {

/// Where a map of logits over the whole input is positive, within a box. The box and the result
/// are in the image's pixels.
Runs mask_in(const at::Tensor& logits, Size input, const Scene& scene, const Rect& box);

/// From a row's extras, in input pixels.
std::vector<Keypoint> keypoints_of(const Extras& extras, std::span<const float> values);

/// IoU, or for a crowd the share of what was found that lies in it. Both have their `mask`.
double mask_overlap(const Object& found, const Object& truth);

/// The area by which keypoints are judged.
double keypoint_area(const Object& truth);
/// COCO's object keypoint similarity (OKS).
double keypoint_similarity(const Object& found, const Object& truth,
                           std::span<const double> sigmas);
bool has_keypoints(const Object& truth);

}  // namespace bitflock
