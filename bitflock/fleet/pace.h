#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace bitflock {

/// Finds workers that are always a little late, and so never keep the others waiting for long.
class Pace {
 public:
  /// One worker's part in one batch.
  struct Lap {
    std::int64_t rounds;  // slices for its busiest thread
    double seconds;
  };
  struct Straggler {
    int worker;
    double factor;  // its time for a slice over the others' median
  };

  /// Returns each straggler once, after it has cost the run `patience` seconds.
  std::optional<Straggler> add(std::span<const Lap> laps, double patience);

 private:
  std::vector<Lap> totals_;
  std::vector<bool> named_;
};

}  // namespace bitflock
