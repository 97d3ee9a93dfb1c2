#pragma once

// The rules that tell a lost or stuck worker from a slow one. They see no clock and no network.

#include <array>

#include "bitflock/base/activity.h"
#include "bitflock/base/settings.h"

namespace bitflock {

/// In seconds.
struct Limits {
  double timeout;  // of silence
  double stall;    // without any progress

  static Limits of(const Settings& settings);
  /// Between a worker's signs of life. More workers send fewer, since each hears them all.
  [[nodiscard]] double beat_interval(int workers) const;
  /// For a worker's first sign of life, which comes only after LibTorch has been loaded.
  [[nodiscard]] double start_up() const;
};

/// A sign of life, as it travels.
struct Beat {
  enum class State : std::uint8_t { working, waiting, ending, leaving };

  State state = State::working;
  float seconds_in_state = 0;
  float seconds_still = 0;  // since any work got done
  std::array<char, 500> doing{};
};

/// Such as "worker 1 on node7".
std::string worker_name(int worker, std::string_view host);

/// The verdict on a silent worker, and on `more` others with it.
std::string silence_verdict(const std::string& worker, double seconds, std::string_view doing,
                            std::int64_t more);

/// One worker's view of itself and of the others.
class Judge {
 public:
  Judge(int own, std::vector<std::string> hosts);

  void hear(int worker, const Beat& beat);
  /// Lets time pass. Time for which this process itself was suspended must be left out.
  void tick(double seconds, const Activity& activity);

  [[nodiscard]] const Beat& own_beat() const { return workers_[own_].beat; }
  [[nodiscard]] int worker_count() const { return static_cast<int>(workers_.size()); }
  /// Why the run must end; empty if another worker has said so already.
  [[nodiscard]] std::optional<std::string> verdict(const Limits& limits) const;
  /// Names each worker that keeps the others waiting, once. Only worker 0 does.
  std::optional<std::string> warning(const Limits& limits);

 private:
  struct Worker {
    std::string host;
    Beat beat;
    double silence = 0;
    bool warned_of = false;
  };

  [[nodiscard]] std::string name(int worker) const;
  [[nodiscard]] std::optional<std::string> verdict_on_silence(const Limits& limits) const;

  int own_;
  std::vector<Worker> workers_;
  Activity activity_;
  std::string doing_;
  double seconds_on_file_ = 0;
};

}  // namespace bitflock
