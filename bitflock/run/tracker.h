#pragma once

#include "bitflock/run/report.h"
#include "bitflock/train/loop.h"

namespace bitflock {

/// Writes TensorBoard's event files, one for each command of a run. Only one worker uses it. After
/// a failure it warns, and writes no more.
class Tracker {
 public:
  explicit Tracker(Progress& progress) : progress_(progress) {}

  /// Readers drop what an earlier command wrote beyond this step.
  void begin(const fs::path& folder, std::int64_t step);
  void add_step(std::int64_t step, const StepRecord& record);
  void add_scores(std::int64_t step, const Outcome& outcome);
  void add_samples(std::int64_t step, const Json& findings);

 private:
  void add_event(std::int64_t step, const std::string& content);

  Progress& progress_;
  fs::path file_;  // empty unless it is being written
};

}  // namespace bitflock
