#pragma once

#include "bitflock/run/workspace.h"

namespace bitflock {

/// Scores the model on a few of `all`, if they have labels. If another usual normalization does far
/// better, that is a warning where the user chose this one, and else an error. If the model
/// `must_know_classes`, their order is checked too.
void doubt_preprocessing(const Workspace& work, const Samples& all, bool must_know_classes,
                         Fleet& fleet, Progress& progress);

}  // namespace bitflock
