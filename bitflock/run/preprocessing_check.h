#pragma once

#include "bitflock/run/workspace.h"

namespace bitflock {

/// Scores the model on a few of the labelled images to score, and warns if another common
/// normalization or channel order does far better; also, if it `must_know_classes`, if it only
/// guesses.
void doubt_preprocessing(const Workspace& work, bool must_know_classes, Fleet& fleet,
                         Progress& progress);

}  // namespace bitflock
