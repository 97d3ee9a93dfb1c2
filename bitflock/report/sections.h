#pragma once

// The sections of a report, as HTML. Each is empty if the runs have nothing for it.

#include "bitflock/report/run_record.h"

namespace bitflock {

using RunRecords = std::span<const RunRecord>;

// From summary.json.
std::string search_section(RunRecords runs);

// From findings.json.
std::string width_section(RunRecords runs);
std::string latency_section(RunRecords runs);
std::string layer_section(RunRecords runs);
std::string range_section(RunRecords runs);
std::string rate_section(const RunRecord& run);
std::string sample_section(RunRecords runs);

// From provenance.json and the recipe.
std::string time_section(RunRecords runs);
std::string origin_section(RunRecords runs);

/// `part(run)` of each, under its name if there are several.
std::string for_each_run(RunRecords runs, const std::function<std::string(const RunRecord&)>& part);

}  // namespace bitflock
