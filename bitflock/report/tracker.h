#pragma once

#include "bitflock/run/run_journal.h"

namespace bitflock {

namespace tensorboard {
class Event;
}  // namespace tensorboard

/// Writes TensorBoard's event files, one for each command of a run. Only one worker uses it. After
/// a failure it warns, and writes no more.
class Tracker : public Reporter {
 public:
  explicit Tracker(Progress& progress) : progress_(progress) {}

  void begin(const fs::path& folder, std::int64_t step) override;
  void add_step(std::int64_t step, const StepRecord& record) override;
  void add_scores(std::int64_t step, const Outcome& outcome) override;
  void add_samples(std::int64_t step, const Json& findings);

 private:
  void add_event(std::int64_t step, tensorboard::Event& content);

  Progress& progress_;
  fs::path file_;  // empty unless it is being written
};

}  // namespace bitflock
