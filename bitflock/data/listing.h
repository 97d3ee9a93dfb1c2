#pragma once

// What a data folder holds.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bitflock/base/files.h"
#include "bitflock/data/file_list.h"

namespace bitflock {

/// Every run folder has this file, which tells it from a class folder.
inline constexpr const char* kRunLockFile = ".bitflock-lock";

struct SplitListing {
  FileList files;  // sorted; or else
  std::string idx_file;
  std::vector<std::string>
      folders;  // the class folders; none for IDX labels, which are classes already
  std::vector<std::int64_t> labels;  // each image's index in `folders`; empty without labels
};

struct Listing {
  /// "train", "val" and "test", or only "all" for a folder that is not split.
  std::map<std::string, SplitListing> splits;
  std::vector<std::string> classes;  // from classes.txt
  std::vector<std::string> notes;    // for the user
  bool arrays = false;               // whether the files are .npy and .npz files, not images
};

/// A folder of images, else one of arrays, or one file of arrays. Throws if it is none of those.
Listing list_data(const fs::path& root);

/// All images in and below a folder, sorted.
std::vector<std::string> list_images(const fs::path& folder);

/// The names in a classes.txt, one a line.
std::vector<std::string> read_class_names(const fs::path& path);

}  // namespace bitflock
