#pragma once

// A setting on the command line that has no effect is refused, since the result would not be the
// one that was asked for. A recipe may hold any, as a run's own holds them all.

#include "bitflock/run/recipe.h"

namespace bitflock {

/// Goes by the names of the `stages` alone, so nothing need be read first. A command that makes no
/// run counts as one stage.
void require_read(const Settings::Changes& given, std::span<const Recipe::Stage> stages,
                  const std::string& model);

/// Also by their tasks and other settings, which must be resolved.
void require_effective(const Settings::Changes& given, std::span<const Recipe::Stage> stages);

}  // namespace bitflock
