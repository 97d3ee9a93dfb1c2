#include "bitflock/fleet/prefetcher.h"

#include "bitflock/exec/lanes.h"

namespace bitflock {

Prefetcher::Prefetcher(std::int64_t batches, ShareOf share_of, Load load, int lanes)
    : batches_(batches), share_of_(std::move(share_of)), load_(std::move(load)), room_(2 * lanes) {
  for (int thread = 0; thread < lanes; ++thread) threads_.emplace_back([this] { keep_loading(); });
}

Prefetcher::~Prefetcher() {
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

std::optional<Prefetcher::Position> Prefetcher::claim_next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closing_ || room_ > 0; });
  while (unclaimed_.size() == 0 && batch_ + 1 < batches_) unclaimed_ = share_of_(++batch_);
  if (closing_ || unclaimed_.size() == 0) return std::nullopt;
  --room_;
  return Position{batch_, unclaimed_.begin++};
}

void Prefetcher::keep_loading() {
  compute_on_this_thread_only();
  while (const std::optional<Position> position = claim_next()) {
    Loaded loaded;
    try {
      loaded.value = load_(position->first, position->second);
    } catch (...) {
      loaded.failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    ready_.emplace(*position, std::move(loaded));
    changed_.notify_all();
  }
}

std::any Prefetcher::take(std::int64_t batch, std::int64_t slice) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ready_.contains({batch, slice}); });
  Loaded loaded = std::move(ready_.extract({batch, slice}).mapped());
  ++room_;
  changed_.notify_all();
  if (loaded.failure) std::rethrow_exception(loaded.failure);
  return std::move(loaded.value);
}

}  // namespace bitflock
