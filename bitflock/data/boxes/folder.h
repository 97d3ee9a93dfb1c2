#pragma once

// The files of a detection dataset, however its folders are named.

#include <map>
#include <set>
#include <unordered_map>

#include "bitflock/data/boxes/labels.h"

namespace bitflock {

class BoxFolder {
 public:
  /// All that lies in and below `root`, apart from runs and predictions.
  explicit BoxFolder(const fs::path& root);
  /// Takes in another folder or file too, and returns the numbers of the images there.
  std::vector<std::size_t> add(const fs::path& path);

  [[nodiscard]] const fs::path& root() const { return root_; }
  [[nodiscard]] const Paths& images() const { return images_; }
  /// Sorted. The extension is in lower case, with its dot.
  [[nodiscard]] Paths files(const std::string& extension) const;

  struct Match {
    std::size_t image;
    std::int64_t closeness;
  };
  /// The image that the file `from` means by `name`, which may have other folders and another
  /// extension or none. Of several, it is the one whose path shares most with those two.
  [[nodiscard]] std::optional<Match> find(std::string name, const fs::path& from) const;
  /// "train", "val" or "test" if the last such word in the path below the root says so, else empty.
  [[nodiscard]] std::string split_in(const fs::path& path) const;

 private:
  void add_file(const fs::path& file, std::vector<std::size_t>& images);
  void walk(const fs::path& folder, std::set<fs::path>& above, std::vector<std::size_t>& images);

  fs::path root_;
  Paths images_;
  std::unordered_map<std::string, std::size_t> numbers_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_stem_;
  std::map<std::string, std::set<fs::path>> others_;
};

/// Absolute, without "." and "..", and with links left as they are.
fs::path plain_path(const fs::path& path);

/// Where YOLO's layout has the labels of this folder of images; empty if it is not named so.
fs::path labels_beside(const fs::path& images);

}  // namespace bitflock
