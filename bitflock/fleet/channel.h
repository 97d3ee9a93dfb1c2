#pragma once

#include <c10/core/Device.h>

#include <cstddef>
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
class Channel {
 public:
  virtual ~Channel() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Where its buffers must lie.
  [[nodiscard]] virtual c10::Device memory() const { return c10::kCPU; }

  /// Fills every other worker's part of `buffer`; this worker's part is its contribution.
  virtual void all_gather(std::byte* buffer, const Parts& parts) = 0;
  /// Sends part q of `sent` to worker q, and receives part q of `received` from it.
  virtual void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                          const Parts& received_parts) = 0;
};

}  // namespace bitflock
