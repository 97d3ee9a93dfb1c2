#include "bitflock/fleet/prefetcher.h"

#include "bitflock/exec/thread_pool.h"

namespace bitflock {

Prefetcher::Prefetcher(Share batches, ShareOf share_of, Load load, int threads)
    : end_(batches.end),
      share_of_(std::move(share_of)),
      load_(std::move(load)),
      room_(2 * threads),
      batch_(batches.begin - 1) {
  for (int thread = 0; thread < threads; ++thread)
    threads_.emplace_back([this](const std::stop_token& closing) { keep_loading(closing); });
}

std::optional<Prefetcher::Position> Prefetcher::claim_next(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, closing, [this] { return room_ > 0; });
  while (unclaimed_.size() == 0 && batch_ + 1 < end_) unclaimed_ = share_of_(++batch_);
  if (closing.stop_requested() || unclaimed_.size() == 0) return std::nullopt;
  --room_;
  return Position{batch_, unclaimed_.begin++};
}

void Prefetcher::keep_loading(const std::stop_token& closing) {
  compute_on_this_thread_only();
  while (const std::optional<Position> position = claim_next(closing)) {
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

std::any Prefetcher::take(std::int64_t batch, std::int64_t slice, bool stays) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ready_.contains({batch, slice}); });
  if (!std::exchange(ready_.at({batch, slice}).seen, true)) ++room_;
  Loaded loaded =
      stays ? ready_.at({batch, slice}) : std::move(ready_.extract({batch, slice}).mapped());
  changed_.notify_all();
  if (loaded.failure) std::rethrow_exception(loaded.failure);
  return std::move(loaded.value);
}

}  // namespace bitflock
