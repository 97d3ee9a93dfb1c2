#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "bitflock/fleet/channel.h"

namespace bitflock {

/// The channel through the hosts' memory, which every job has.
class Transport : public Channel {
 public:
  [[nodiscard]] int size() const final { return static_cast<int>(hosts().size()); }
  /// Each worker's.
  [[nodiscard]] virtual const std::vector<std::string>& hosts() const = 0;

  /// Ends all workers at once, for a failure that cannot be told to them.
  [[noreturn]] virtual void abort(const std::string& message) = 0;
};

/// Asks until the answer is yes, without taking the core from a worker that still computes.
void wait_politely(const std::function<bool()>& is_done);

/// This process's number, if mpirun or srun started it as one of a job's.
std::optional<int> rank_in_job();

/// Joins the job that started this process. A process on its own needs no MPI.
std::unique_ptr<Transport> join_job();
std::unique_ptr<Transport> lone_transport();

}  // namespace bitflock
