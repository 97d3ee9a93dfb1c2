#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"

namespace bitflock {

/// Checks all that the job's runs would, goes through each stage briefly, and writes nothing.
/// Returns what they would cost, as text for standard output.
std::string dry_run(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
