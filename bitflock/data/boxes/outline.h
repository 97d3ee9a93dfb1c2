#pragma once

// What a detection dataset says about itself, in a data.yaml or in lists.

#include "bitflock/data/boxes/class_lists.h"
#include "bitflock/data/boxes/folder.h"

namespace bitflock {

/// Images by their numbers, for each split.
using SplitImages = std::map<std::string, std::vector<std::size_t>>;

struct Outline {
  ClassLists lists;
  bool from_yaml = false;
  SplitImages splits;                          // may be empty
  std::map<std::string, std::string> missing;  // for a split that is named, why it was not found
  std::string error;                           // matters only if there are labels
  std::vector<std::string> notes;
};

/// From the `yaml` file if one is given, else from what the folder holds. The folder takes in what
/// is named outside it.
Outline read_outline(BoxFolder& folder, const fs::path& yaml);

/// The images of a file whose lines are paths, or the bare names of Pascal VOC.
std::vector<std::size_t> read_image_list(const fs::path& file, BoxFolder& folder, Outline& outline);

// The data.yaml of Ultralytics and Roboflow.

/// Whether a YAML file names classes, and is no model's.
bool describes_data(const fs::path& yaml);

ClassList classes_in_yaml(const fs::path& yaml);

/// What is not found goes into the outline's `missing` or `error`.
SplitImages splits_in_yaml(const fs::path& yaml, BoxFolder& folder, Outline& outline);

}  // namespace bitflock
