#pragma once

#include "bitflock/data/listing.h"

namespace bitflock {

/// Gives images without class folders the labels, and the splits, that tables beside them have.
/// If such a table cannot be used, `label_error` says why and nothing else changes. The `root`
/// may be the table itself.
void read_label_tables(const fs::path& root, Listing& listing);

}  // namespace bitflock
