#pragma once

#include "bitflock/base/facts.h"
#include "bitflock/data/listing.h"

namespace bitflock {

/// How much of a dataset is read to recognise it. Beyond that, evenly spread files stand for the
/// content of the others.
struct ReadingBudget {
  std::uint64_t files = 100000;
  std::uint64_t bytes = std::uint64_t{1} << 30U;
};

/// What tells the data in `root` from any other, wherever it lies: the classes, the labels, and
/// each file's name, size and content. Times play no part, so a copy is the same data.
/// Checkpoints hold a digest of this, so its form is part of their format.
Facts fingerprint(const Listing& listing, const fs::path& root, ReadingBudget budget = {});

}  // namespace bitflock
