#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace bitflock {

/// Turns LibTorch's own threading off for the calling thread; it would change the order of sums.
/// Every thread calls this before its first tensor operation.
void compute_on_this_thread_only();

/// The threads that compute. The thread that calls `for_each` is one of them.
class ThreadPool {
 public:
  explicit ThreadPool(int count);

  [[nodiscard]] int count() const { return static_cast<int>(threads_.size()) + 1; }

  /// Calls work(0) to work(count - 1), started in that order. After a failure no more are started,
  /// and the exception of the lowest index is thrown.
  void for_each(std::int64_t count, const std::function<void(std::int64_t)>& work);

 private:
  [[nodiscard]] bool has_work() const { return next_ < end_ && !failure_; }
  void work_through(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  const std::function<void(std::int64_t)>* work_ = nullptr;
  std::int64_t next_ = 0;
  std::int64_t end_ = 0;
  int busy_ = 0;
  std::exception_ptr failure_;
  std::int64_t failed_index_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace bitflock
