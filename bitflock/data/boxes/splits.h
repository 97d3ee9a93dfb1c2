#pragma once

// Which split each image of a detection dataset belongs to.

#include "bitflock/data/boxes/matching.h"
#include "bitflock/data/boxes/outline.h"

namespace bitflock {

struct Division {
  SplitImages splits;            // "all" if there is only one; only "train" may be without labels
  bool is_for_training = false;  // as `BoxLabels` has it
  std::vector<std::string> notes;
};

/// Throws where training images would be scored in place of others. If the labels are `one_file`
/// that was given by itself, the images that it does not mention are of no account.
Division divide(const LabelSet& set, const Matches& matches, const BoxFolder& folder,
                const Outline& outline, bool one_file);

}  // namespace bitflock
