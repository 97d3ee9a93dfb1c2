#pragma once

// A run's results, as text and as JSON.

#include "bitflock/stages/journal.h"

namespace bitflock {

/// For checkpoints.
Json stored(const Outcome& outcome);
Outcome outcome_in(const Json& json);

/// The content of summary.json, for a run of `stage_count` stages of which these have begun.
Json summary_of(std::string_view status, const std::vector<Outcome>& stages,
                std::size_t stage_count);

/// Each stage's figures before and after.
std::string outcome_tables(const std::vector<Outcome>& stages);

}  // namespace bitflock
