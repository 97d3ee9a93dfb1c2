#pragma once

#include <functional>
#include <mutex>

#include "bitflock/fleet/judge.h"

namespace bitflock {

/// The thread that ends this worker when the run can no longer go on. It runs from before the
/// workers meet until the process exits, and never waits for MPI, which a frozen peer can block.
class Watch {
 public:
  /// The process has one. The first call starts it.
  static Watch& get();

  void set_limits(const Limits& limits);
  /// The workers have met. `abort_job` asks the engine to end them all.
  void joined(std::vector<std::string> hosts, std::function<void()> abort_job);
  /// `release` is called first if the run must be ended, and gets half a second.
  void before_ending(std::function<void()> release);
  /// The workers have agreed on this exit status, and only have to part.
  void leaving(int status);

  [[nodiscard]] Beat own_beat();
  [[nodiscard]] double beat_interval();
  void hear(int worker, const Beat& beat);

  /// Ends the run on every worker. `verdict` is empty if another worker has given it.
  [[noreturn]] void end_run(const std::string& verdict);

 private:
  Watch();
  [[noreturn]] void keep_watching();
  std::optional<std::string> look(double seconds);

  const int own_;
  const std::string host_;
  std::mutex mutex_;
  Limits limits_;
  Judge judge_;
  bool joining_;
  bool ending_ = false;
  std::optional<int> agreed_status_;
  double seconds_in_phase_ = 0;  // of joining or leaving
  std::function<void()> abort_job_;
  std::function<void()> release_;
};

}  // namespace bitflock
