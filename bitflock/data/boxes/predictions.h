#pragma once

// What `predict` wrote into a folder of data is no part of that data.

#include <set>

#include "bitflock/data/listing.h"

namespace bitflock {

/// Those of a folder's subfolders that hold predictions.
std::set<std::string> predicted_folders(const fs::path& folder, const FolderEntries& entries);

}  // namespace bitflock
