#pragma once

#include "bitflock/data/listing.h"

namespace bitflock {

/// Images with their masks, depth maps or other targets, from a folder or from one list file.
/// Without splits if there are no targets. A folder may be called as one of the sought heads.
Listing list_maps(const fs::path& root, const Sought& sought);

/// Whether this is a file that may list images.
bool is_list_file(const fs::path& path);

}  // namespace bitflock
