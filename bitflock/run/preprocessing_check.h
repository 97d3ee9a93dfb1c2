#pragma once

#include "bitflock/run/workspace.h"

namespace bitflock {

/// Scores the model on a few of `all`, if they have labels, and warns if another common
/// normalization or channel order does far better; also, if it `must_know_classes`, if it only
/// guesses.
void doubt_preprocessing(const Workspace& work, const Samples& all, bool must_know_classes,
                         Fleet& fleet, Progress& progress);

}  // namespace bitflock
