#pragma once

// A run's results, as text and as JSON.

#include <nlohmann/json.hpp>
#include <string>

#include "bitflock/train/task.h"

namespace bitflock {

using Json = nlohmann::ordered_json;

/// What a run did.
struct Outcome {
  Metrics metrics;   // of the output model
  Metrics baseline;  // of the input model
  std::int64_t size_bytes = 0;
  std::int64_t baseline_size_bytes = 0;
  std::int64_t steps = 0;
  double images_per_second = 0;
};

Json to_json(const Metrics& metrics);

/// Indented, with a final newline. Names that are not UTF-8 do not make it fail.
std::string json_text(const Json& json);

std::string metrics_table(const Metrics& metrics);
std::string before_and_after_table(const Outcome& outcome);

}  // namespace bitflock
