#pragma once

#include "bitflock/report/run_record.h"

namespace bitflock {

/// report.html: all about one run, or several side by side. `first` is HTML that goes ahead.
std::string page_of_runs(const std::vector<RunRecord>& runs, const std::string& first = "");

/// A head, and a row of results for each run.
std::vector<Names> overview_of(const std::vector<RunRecord>& runs);

}  // namespace bitflock
