#pragma once

#include "bitflock/fleet/judge.h"
#include "bitflock/fleet/mpirun.h"

namespace bitflock {

/// Where the workers run. Without hosts, all run on this one.
struct Placement {
  int workers;
  std::vector<Host> hosts;
};

/// What the launcher knows of its workers, from their pulses, and its words for their loss.
class Roll {
 public:
  Roll(const Placement& placement, const Limits& limits);

  void hear(const std::string& pulse);
  void tick(double seconds);

  [[nodiscard]] bool all_heard() const;
  /// Whether some worker has not been heard yet, although fleet.timeout has passed.
  [[nodiscard]] bool start_is_late() const;
  /// `frozen` says that a process has been seen stopped, so a late start is not just a slow one.
  [[nodiscard]] std::optional<std::string> verdict(bool frozen) const;

  [[nodiscard]] std::string killed(int worker, int signal) const;
  /// For workers that mpirun ended or lost.
  [[nodiscard]] std::string explain(const MpirunReport& report, int wait_status) const;

 private:
  struct Worker {
    std::string host;
    std::string doing = "starting";
    double silence = 0;
    bool heard = false;
  };

  [[nodiscard]] std::string name(std::size_t worker) const;

  Limits limits_;
  std::vector<Worker> workers_;
  std::vector<std::string> other_hosts_;
};

}  // namespace bitflock
