#pragma once

#include <vector>

#include "bitflock/base/files.h"

namespace bitflock {

/// The classes of some masks, in the order of their numbers.
struct ClassTable {
  std::vector<std::string> names;
  std::vector<std::uint32_t> colours;  // as 0xRRGGBB; empty if they are unknown

  /// A name a line, each with three numbers for its colour or all without.
  static ClassTable read(const fs::path& path);
  /// If all are called as in CSS, such as "#ff8000", they have those colours.
  static ClassTable named(std::vector<std::string> names);
  /// The 19 that Cityscapes scores.
  static ClassTable cityscapes();
};

/// The place in that table of one of Cityscapes' label ids, or -1.
std::int64_t cityscapes_train_id(std::int64_t label_id);

/// The colour that Pascal VOC's palette has for a number up to 255.
std::uint32_t voc_colour(std::uint32_t number);

}  // namespace bitflock
