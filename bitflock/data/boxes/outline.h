#pragma once

// What a detection dataset says about itself, in a data.yaml or in lists.

#include "bitflock/data/boxes/folder.h"

namespace bitflock {

struct Outline {
  BoxClasses classes;  // may be empty
  bool keypoints = false;
  bool from_yaml = false;
  std::map<std::string, std::vector<std::size_t>> splits;  // images by their numbers; may be empty
  std::vector<std::string> notes;
};

/// From the `yaml` file if one is given, else from what the folder holds. The folder takes in what
/// is named outside it.
Outline read_outline(BoxFolder& folder, const fs::path& yaml);

}  // namespace bitflock
