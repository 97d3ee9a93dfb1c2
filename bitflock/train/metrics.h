#pragma once

// Metrics as JSON and as text.

#include "bitflock/base/json.h"
#include "bitflock/train/task.h"

namespace bitflock {

Json to_json(const Metrics& metrics);
Metrics metrics_in(const Json& json);

/// A metric's name with its unit, and its value with the digits that count.
std::string label_of(const std::string& name);
std::string figure_text(const std::string& name, double value);
/// The same for one of the metrics, or a dash.
std::string figure_text(const std::string& name, const Metrics& metrics);

/// Such as "-0.30 ± 0.45"; empty if there is nothing to compare.
std::string change_text(const std::string& name, const Metrics& before, const Metrics& after,
                        const Metrics& sampling_errors);
std::string size_change_text(std::int64_t before, std::int64_t after);

std::string metrics_table(const Metrics& metrics);

}  // namespace bitflock
