#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"
#include "bitflock/run/report.h"
#include "bitflock/train/loop.h"

namespace bitflock {

/// The folder that a run writes. All workers make the same calls, and one of them writes.
class RunFolder {
 public:
  /// Refuses a folder that holds another run, unless the job is forced. Writes nothing yet.
  RunFolder(const Job& job, Fleet& fleet);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Marks a run that was started and not finished as failed.
  ~RunFolder();

  /// `job` has its settings resolved.
  void start(const Job& job);
  /// Long runs log about a thousand of their `steps`.
  void log(const StepRecord& record, std::int64_t steps);
  void write_model(const std::string& bytes);
  void finish(const Outcome& outcome);

  [[nodiscard]] fs::path model_path() const;

 private:
  void write_summary(std::string_view status, const Outcome& outcome) const;

  fs::path path_;
  std::string command_;
  Fleet& fleet_;
  bool unfinished_ = false;  // only on the worker that writes
};

}  // namespace bitflock
