#pragma once

// Splits of class folders or of plain images, arrays and IDX files.

#include "bitflock/data/listing.h"

namespace bitflock {

/// All in and below a folder, sorted. Pictures in formats that we lack are added to `unread`.
std::vector<std::string> list_samples(const fs::path& folder, IsSample is_sample,
                                      std::vector<std::string>& unread);

/// As `split_named`, but also for names such as seg_train, TestSet, val2017 and eval.
std::string_view split_meant(const std::string& name);

/// The only folder in `root` if the splits lie in that, as archives leave them; else `root`.
fs::path folder_of_splits(const fs::path& root);

/// Without splits if there are no samples.
Listing list_class_folders(const fs::path& root, bool arrays, const Sought& sought);

/// Says in `split_error` if a folder in `root` is called val or test, yet gave no such split.
void doubt_missing_split(const fs::path& root, Listing& listing);

}  // namespace bitflock
