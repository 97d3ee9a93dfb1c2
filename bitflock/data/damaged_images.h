#pragma once

// data.on_error=skip. Every image is tried before any is drawn, so the result is that of data
// without the damaged ones, whoever came across them.

#include "bitflock/base/settings.h"
#include "bitflock/data/listing.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

bool skips_damaged(const Settings& settings);

/// Without the samples whose image or target cannot be read. Its `skipped` says why.
Listing without_damaged(Listing listing, Fleet& fleet);

/// Takes the samples that have a reason, one for each, out of the split.
void leave_out(SplitListing& split, const std::vector<std::string>& reasons);

/// Warns of each that was skipped.
void name_skipped(const Listing& listing, Progress& progress);

}  // namespace bitflock
