#pragma once

#include "bitflock/base/progress.h"
#include "bitflock/data/dataset.h"

namespace bitflock {

/// One line with the classes, and the images and labels in each split.
void note_what_was_found(const Dataset& dataset, Progress& progress);

}  // namespace bitflock
