#pragma once

// A dataset may keep its labels in several formats, and not all of them whole.

#include <memory>

#include "bitflock/data/boxes/matching.h"
#include "bitflock/data/boxes/outline.h"

namespace bitflock {

struct MatchedLabels {
  LabelSet set;
  Matches matches;
};

/// The first format that describes every image in which any format has an object, or `only` that
/// JSON file. Throws if none does. Null if there are no labels.
std::unique_ptr<MatchedLabels> read_labels(const BoxFolder& folder, const Outline& outline,
                                           const fs::path& only, Shapes shapes);

}  // namespace bitflock
