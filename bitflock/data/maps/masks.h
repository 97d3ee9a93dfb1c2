#pragma once

// From the numbers and colours in mask files to classes.

#include <optional>

#include "bitflock/data/file_list.h"
#include "bitflock/data/maps/class_table.h"
#include "bitflock/data/raster.h"

namespace bitflock {

/// Of a mask or a depth map. A gray picture that was saved in colour stays in colour.
Raster read_raster(const std::string& path);

/// Up to `most` of the files that are there, spread evenly.
std::vector<std::string> some_of(const FileList& files, std::size_t most);

struct MaskCoding {
  static constexpr std::int64_t kIgnored = -1;
  static constexpr std::int64_t kUsualIgnored = 255;

  ClassTable table;                   // has a name for each class
  std::vector<std::int64_t> ignored;  // numbers
  bool binary = false;                // 255 is class 1
  bool is_soft = false;               // and so is any gray above the middle
  std::int64_t first = 0;             // the number of the table's first class
  std::vector<std::int64_t> outputs;  // the model's for each class, if its order is another

  /// `table` holds what the data and the model say of the classes, which may be nothing. `ignored`
  /// is the user's. The masks are looked at as far as those leave a doubt.
  static MaskCoding of(const FileList& masks, ClassTable table, std::int64_t model_classes,
                       const std::optional<std::vector<std::int64_t>>& ignored);

  /// The class of each pixel. A value that stands for none is an error.
  [[nodiscard]] std::vector<float> classes_in(const Raster& mask, const std::string& path) const;
};

}  // namespace bitflock
