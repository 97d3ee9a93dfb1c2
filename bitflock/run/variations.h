#pragma once

#include "bitflock/run/job.h"

namespace bitflock {

/// One run of a sweep.
struct Variation {
  std::string folder;                                       // its name, inside the sweep's
  std::vector<std::pair<std::string, std::string>> values;  // by setting, as they were typed
  Job job;
};

/// Every combination of the job's sweeps, the last of which changes fastest.
std::vector<Variation> variations_of(const Job& job);

}  // namespace bitflock
