#pragma once

// What a data folder holds.

#include <map>

#include "bitflock/data/file_list.h"
#include "bitflock/data/maps/class_table.h"
#include "bitflock/data/objects.h"

namespace bitflock {

/// Every run folder has this file, which tells it from a class folder.
inline constexpr const char* kRunLockFile = ".bitflock-lock";

/// What `predict` writes into its folder, which is then no part of a detection dataset.
inline constexpr const char* kPredictionsFile = "predictions.json";

struct BoxClasses;
struct BoxLabels;

struct SplitListing {
  FileList files;  // sorted; or else
  std::string idx_file;
  std::vector<std::string>
      folders;  // the class folders; none for IDX labels, which are classes already
  std::vector<std::int64_t> labels;        // each image's index in `folders`; empty without labels
  std::shared_ptr<const BoxLabels> boxes;  // in a detection dataset
  std::map<std::string, FileList> maps;    // in a dense one: by their role, as `MapFiles` has them
  std::string table;  // the file that gave the labels; then `folders` are the names in it
  std::vector<std::string> inner_folders;  // the paths of some that were not taken for classes
};

struct Listing {
  /// "train", "val" and "test", or only "all" for a folder that is not split.
  std::map<std::string, SplitListing> splits;
  std::vector<std::string> classes;          // from classes.txt
  std::map<std::string, ClassTable> tables;  // of masks, by their role
  std::vector<std::string> notes;            // for the user
  std::vector<std::string> warnings;
  std::vector<std::string> skipped;  // why each image that is left out could not be read
  std::string box_error;    // why labels of boxes were not read, which matters only to a detector
  bool arrays = false;      // whether the files are .npy and .npz files, not images
  std::string label_error;  // why classes or masks that are there were not read
  std::string split_error;  // why a split to score on may be there, although none was found
  std::string copies;       // which were left out of the scored split, for being training images
  bool has_hinted_split = false;  // beside train/, such as eval/
};

/// Which labels to look for before class folders.
struct Sought {
  bool boxes = false;
  bool maps = false;
  std::vector<std::string> heads;  // the names of dense heads, which their folders may have

  bool skips_damaged = false;  // then an unreadable image is listed too, to be left out later
  bool plain_splits = false;   // none beside train/ that is only hinted at
  Shapes shapes = Shapes::none;

  auto operator<=>(const Sought&) const = default;
};

/// A folder of images, else one of arrays, or one file of arrays. Throws if it is none of those.
Listing list_data(const fs::path& root, const Sought& sought = {});

/// Full paths, sorted. Hidden entries and the litter of operating systems are left out.
struct FolderEntries {
  std::vector<std::string> folders;
  std::vector<std::string> samples;
  std::vector<std::string> others;
};
/// Says by its path whether a file holds samples.
using IsSample = bool (*)(std::string_view);
FolderEntries entries_of(const fs::path& folder, IsSample is_sample);

/// "train", "val" or "test" for the words that mean those, else empty.
std::string_view split_named(const std::string& name);

/// All images in and below a folder, sorted.
std::vector<std::string> list_images(const fs::path& folder);

/// The names in a classes.txt, one a line.
std::vector<std::string> read_class_names(const fs::path& path);

/// Those of its maps, such as "segmentation".
std::vector<std::string> roles_in(const Listing& listing);

/// The classes of the training split's boxes, else of the first that has some; null if none has.
const BoxClasses* box_classes_in(const Listing& listing);

bool has_class_folders(const Listing& listing);

}  // namespace bitflock
