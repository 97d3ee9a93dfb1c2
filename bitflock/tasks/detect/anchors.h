#pragma once

#include "bitflock/base/random.h"
#include "bitflock/tasks/detect/head.h"

namespace bitflock {

/// The IoU of two boxes with one centre.
double likeness(Anchor a, Anchor b);

/// So many anchors for boxes of these sizes, the smallest first: k-means by likeness, the best of
/// several starts.
std::vector<Anchor> fit_anchors(std::vector<Anchor> sizes, std::int64_t count, Key key);

}  // namespace bitflock
