#pragma once

// A run's results, as text and as JSON.

#include <nlohmann/json.hpp>
#include <string>

#include "bitflock/train/task.h"

namespace bitflock {

using Json = nlohmann::ordered_json;

/// What a stage did, or has done so far.
struct Outcome {
  std::string stage;
  Metrics metrics;   // of the output model
  Metrics baseline;  // of the input model
  std::int64_t size_bytes = 0;
  std::int64_t baseline_size_bytes = 0;
  std::int64_t steps = 0;
  std::int64_t images = 0;  // that those steps trained on, and
  double seconds = 0;       // the time that they took

  std::int64_t counted_bytes = 0;  // of a float model with codebooks, as the papers count

  /// For checkpoints.
  [[nodiscard]] Json stored() const;
  static Outcome from_stored(const Json& json);
};

/// The content of summary.json, for a run of `stage_count` stages of which these have begun.
Json summary_of(std::string_view status, const std::vector<Outcome>& stages,
                std::size_t stage_count);

Json to_json(const Metrics& metrics);

/// Indented, with a final newline. Names that are not UTF-8 do not make it fail.
std::string json_text(const Json& json);
/// Likewise, on one line.
std::string json_line(const Json& json);

/// A metric's name with its unit, and its value with the digits that count.
std::string label_of(const std::string& name);
std::string figure_text(const std::string& name, double value);
/// In columns, and followed by an empty line.
std::string text_table(const std::vector<Names>& rows);

std::string metrics_table(const Metrics& metrics);
/// Each stage's figures before and after.
std::string outcome_tables(const std::vector<Outcome>& stages);

}  // namespace bitflock
