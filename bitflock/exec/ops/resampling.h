#pragma once

#include "bitflock/exec/operators.h"

namespace bitflock {

/// How often a Resize repeats an image's rows and its columns; empty if it does anything else.
/// Of the image, only the sizes are read.
Ints repeats_of(Call call);

}  // namespace bitflock
