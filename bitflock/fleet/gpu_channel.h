#pragma once

#include <array>
#include <functional>

#include "bitflock/device/gpu.h"
#include "bitflock/fleet/channel.h"

namespace bitflock {

/// NCCL, between workers that each have a GPU of their own. It gathers only parts of one size. Its
/// calls return once the data has arrived, and do all their waiting through the plan's function.
class GpuChannel : public Channel {
 public:
  using Id = std::array<char, 128>;
  struct Plan {
    int rank;
    int size;
    const Gpu* gpu;
    void (*wait_until)(const std::function<bool()>& is_done);
  };

  /// One worker makes it, and all connect with it.
  [[nodiscard]] virtual Id new_id() = 0;
  virtual void connect(const Id& id) = 0;
  /// Any thread may call this. It stops what the GPU is waiting for, and all other calls then
  /// throw.
  virtual void abort() = 0;
};

}  // namespace bitflock

/// In the CUDA module.
extern "C" bitflock::GpuChannel* bitflock_open_nccl(const bitflock::GpuChannel::Plan& plan);
