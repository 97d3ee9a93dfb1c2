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
  /// Of two images that suit a name equally, `find` then takes this one.
  void prefer(std::size_t image) { preferred_.insert(image); }

  [[nodiscard]] const fs::path& root() const { return root_; }
  [[nodiscard]] const Paths& images() const { return images_; }
  /// Sorted. The extension is in lower case, with its dot.
  [[nodiscard]] Paths files(const std::string& extension) const;
  /// The folders that `predict` wrote.
  [[nodiscard]] const std::set<std::string>& predicted() const { return predicted_; }

  struct Match {
    std::size_t image;
    std::int64_t closeness;
    bool is_at_home = false;           // it lies where the layout or the name's own folders say
    std::optional<std::size_t> rival;  // another image that suits as well
  };
  /// The image that the file `from` means by `name`, which may have other folders and another
  /// extension or none. Of several, it is the one whose path shares most with those two.
  [[nodiscard]] std::optional<Match> find(std::string name, const fs::path& from) const;
  /// The error for a match whose rival is no copy of its image, else empty.
  [[nodiscard]] std::string doubt_about(const Match& match, const fs::path& from) const;

  /// "train", "val" or "test" if the last such word in the path below the root says so, else empty.
  [[nodiscard]] std::string split_in(const fs::path& path) const;
  /// The same for an image's folder.
  [[nodiscard]] const std::string& split_of(std::size_t image) const {
    return places_[place_of_[image]].split;
  }
  /// Whether its folder is named for masks or for another tool's runs.
  [[nodiscard]] bool is_derived(std::size_t image) const;

 private:
  using Words = std::vector<std::string>;
  using Numbers = std::vector<std::size_t>;

  struct Place {  // a folder
    Words parts;  // below the root
    std::string split;
    std::string home;  // the same for a folder of images and that of their labels
    bool holds_masks;
    bool holds_images;  // by its name
  };
  struct Namesakes {  // images with one stem
    Numbers all;
    std::unordered_map<std::string, Numbers> by_part;  // once they are many
  };

  [[nodiscard]] Place place_at(const fs::path& folder) const;
  static Numbers candidates(const Namesakes& namesakes, const Words& parts);
  void add_file(const fs::path& file, Numbers& images);
  void walk(const fs::path& folder, std::set<fs::path>& above, Numbers& images);

  fs::path root_;
  Paths images_;
  Numbers place_of_;
  std::vector<Place> places_;
  std::unordered_map<std::string, std::size_t> numbers_;  // of images and of places, by path
  std::unordered_map<std::string, Namesakes> by_stem_;
  std::map<std::string, std::set<fs::path>> others_;
  std::set<std::size_t> preferred_;
  std::set<std::string> predicted_;
};

/// Absolute, without "." and "..", and with links left as they are.
fs::path plain_path(const fs::path& path);

/// Whether a plain path is this folder or lies below it.
bool lies_in(const fs::path& path, const fs::path& folder);

/// Where YOLO's layout has the labels of this folder of images; empty if it is not named so.
fs::path labels_beside(const fs::path& images);

}  // namespace bitflock
