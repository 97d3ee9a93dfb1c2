#pragma once

// The data.yaml of Ultralytics and Roboflow.

#include "bitflock/data/boxes/outline.h"

namespace bitflock {

/// Whether a YAML file names classes, and is no model's.
bool describes_data(const fs::path& yaml);

ClassList classes_in_yaml(const fs::path& yaml);

/// What is not found goes into the outline's `missing` or `error`.
SplitImages splits_in_yaml(const fs::path& yaml, BoxFolder& folder, Outline& outline);

}  // namespace bitflock
