#pragma once

#include "bitflock/data/fingerprint.h"

namespace bitflock {

/// For each of the `files` that has the very bytes of one of the `originals`: that one's path.
/// Only files of equal size are read. Past the budget, those are the ones of equal name, and an
/// even sample of the others; all are read if that sample has a copy.
std::map<std::size_t, std::string> find_copies(const FileList& files, const FileList& originals,
                                               ReadingBudget budget = {});

}  // namespace bitflock
