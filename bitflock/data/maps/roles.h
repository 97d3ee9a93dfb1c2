#pragma once

// What the names of a file and its folders say that it is.

#include <vector>

#include "bitflock/base/files.h"

namespace bitflock {

struct NamedFile {
  /// Empty for an input; else a kind of map, a head's name, `kPreviousFrames` or `kUnused`.
  std::string role;
  std::string split;                 // empty if the path names none
  std::string key;                   // what an image and its targets have in common
  std::vector<std::string> context;  // the words of its folders that say none of this
  int rank = 0;                      // of two targets for one image, the higher is taken

  static constexpr const char* kUnused = "-";

  /// `path` starts below the dataset's root. A folder may be called as one of the `heads`.
  static NamedFile of(const fs::path& path, const std::vector<std::string>& heads);
};

}  // namespace bitflock
