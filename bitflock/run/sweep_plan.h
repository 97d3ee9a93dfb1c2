#pragma once

// The runs of a sweep, and its sweep.json, which says how far each has come.

#include "bitflock/base/files.h"
#include "bitflock/base/job.h"
#include "bitflock/base/json.h"

namespace bitflock {

inline constexpr int kSweepFormat = 1;

/// Empty if the folder has none.
std::string plan_text(const fs::path& folder);
Json parse_plan(const std::string& text, const fs::path& folder);

/// The folders of a sweep's runs, begun or not; none if it is no sweep.
std::vector<fs::path> runs_of_sweep(const fs::path& folder);

/// One run of a sweep.
struct Variation {
  std::string folder;                                       // its name, inside the sweep's
  std::vector<std::pair<std::string, std::string>> values;  // by setting, as they were typed
  Job job;
};

/// Every combination of the job's sweeps, the last of which changes fastest.
std::vector<Variation> variations_of(const Job& job);

}  // namespace bitflock
