#pragma once

// Which columns of a table hold the images and their classes.

#include <functional>
#include <set>

#include "bitflock/data/listing.h"

namespace bitflock {

struct LabelRow {
  std::int64_t line;
  std::string image;
  std::string label;  // may be empty
  std::string split;  // likewise
};

/// None if the file is not about our `images`, of which there are so many. `classes` are those
/// that are known already.
std::vector<LabelRow> read_label_rows(const fs::path& file,
                                      const std::function<bool(const std::string&)>& is_image,
                                      std::size_t images, const std::set<std::string>& classes);

/// Gives images without class folders the labels, and the splits, that tables beside them have.
/// If such a table cannot be used, `label_error` says why and nothing else changes. The `root`
/// may be the table itself.
void read_label_tables(const fs::path& root, Listing& listing);

}  // namespace bitflock
