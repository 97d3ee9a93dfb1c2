#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace bitflock {

/// The time of a loop that watches others. A long gap means that the watcher itself was suspended
/// or held up, most likely with those it watches, so that does not count against them.
class Ticks {
 public:
  static constexpr std::chrono::milliseconds kLength{100};

  /// Seconds since the last call.
  double next() {
    const Clock::time_point now = Clock::now();
    const Clock::duration gap = now - std::exchange(last_, now);
    return std::chrono::duration<double>(std::min<Clock::duration>(gap, 3 * kLength)).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

}  // namespace bitflock
