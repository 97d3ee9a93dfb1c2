#pragma once

#include <any>
#include <condition_variable>
#include <exception>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "bitflock/fleet/tree_sum.h"

namespace bitflock {

/// Loads one worker's slices in order, on threads of its own, a bounded number ahead of their use.
class Prefetcher {
 public:
  using Load = std::function<std::any(std::int64_t batch, std::int64_t slice)>;
  using ShareOf = std::function<Share(std::int64_t batch)>;

  Prefetcher(Share batches, ShareOf share_of, Load load, int threads);

  /// Waits for a slice and hands it over, or throws what loading it threw. Threads ask in order.
  /// One that `stays` is copied, and must be taken again.
  std::any take(std::int64_t batch, std::int64_t slice, bool stays = false);

 private:
  using Position = std::pair<std::int64_t, std::int64_t>;
  struct Loaded {
    std::any value;
    std::exception_ptr failure;
    bool seen = false;
  };

  std::optional<Position> claim_next(const std::stop_token& closing);
  void keep_loading(const std::stop_token& closing);

  std::int64_t end_;
  ShareOf share_of_;
  Load load_;
  int room_;  // slices that may still be started
  std::int64_t batch_;
  Share unclaimed_{0, 0};
  std::map<Position, Loaded> ready_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::jthread> threads_;
};

}  // namespace bitflock
