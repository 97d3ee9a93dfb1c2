#pragma once

// A sweep is a folder of runs that differ in some settings, and take turns on the same workers.

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"

namespace bitflock {

bool is_sweep(const fs::path& folder, Fleet& fleet);
/// The folders of a sweep's runs, begun or not; none if it is no sweep.
std::vector<fs::path> runs_of_sweep(const fs::path& folder);

// These return the text for standard output.
std::string start_sweep(const Job& job, Fleet& fleet, Progress& progress);
std::string resume_sweep(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
