#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace bitflock {

/// Where each worker's part lies in a buffer, in bytes.
struct Parts {
  std::vector<int> offsets;
  std::vector<int> sizes;

  /// Parts of these sizes, one after the other.
  static Parts adjoining(const std::vector<std::size_t>& sizes);
  [[nodiscard]] std::size_t total() const;
};

/// Moves bytes between workers. Every worker makes the same calls in the same order.
class Transport {
 public:
  virtual ~Transport() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] int size() const { return static_cast<int>(hosts().size()); }
  /// Each worker's.
  [[nodiscard]] virtual const std::vector<std::string>& hosts() const = 0;

  /// Fills every other worker's part of `buffer`; this worker's part is its contribution.
  virtual void all_gather(std::byte* buffer, const Parts& parts) = 0;
  /// Sends part q of `sent` to worker q, and receives part q of `received` from it.
  virtual void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                          const Parts& received_parts) = 0;
  /// Ends all workers at once, for a failure that cannot be told to them.
  [[noreturn]] virtual void abort(const std::string& message) = 0;
};

/// This process's number, if mpirun or srun started it as one of a job's.
std::optional<int> rank_in_job();

/// Joins the job that started this process. A process on its own needs no MPI.
std::unique_ptr<Transport> join_job();
std::unique_ptr<Transport> lone_transport();

}  // namespace bitflock
