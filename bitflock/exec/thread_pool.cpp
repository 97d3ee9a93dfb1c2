#include "bitflock/exec/thread_pool.h"

#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>

#include <utility>

#include "bitflock/base/activity.h"
#include "bitflock/device/gpu.h"

namespace bitflock {

void compute_on_this_thread_only() {
  static std::mutex settings_are_global;
  const std::scoped_lock lock(settings_are_global);
  at::set_num_threads(1);
  at::init_num_threads();
  // Else a GPU's backward pass would run on a thread of LibTorch's own.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (const Gpu* gpu = this_gpu()) gpu->serve_this_thread();
}

ThreadPool::ThreadPool(int count) {
  compute_on_this_thread_only();
  for (int thread = 1; thread < count; ++thread) {
    threads_.emplace_back([this](const std::stop_token& closing) {
      compute_on_this_thread_only();
      std::unique_lock lock(mutex_);
      while (changed_.wait(lock, closing, [this] { return has_work(); })) work_through(lock);
    });
  }
}

void ThreadPool::work_through(std::unique_lock<std::mutex>& lock) {
  while (has_work()) {
    const std::int64_t index = next_++;
    ++busy_;
    lock.unlock();
    std::exception_ptr failure;
    try {
      (*work_)(index);
    } catch (...) {
      failure = std::current_exception();
    }
    count_move();
    lock.lock();
    if (failure && (!failure_ || index < failed_index_)) {
      failure_ = failure;
      failed_index_ = index;
    }
    if (--busy_ == 0 && !has_work()) changed_.notify_all();
  }
}

void ThreadPool::for_each(std::int64_t count, const std::function<void(std::int64_t)>& work) {
  std::unique_lock lock(mutex_);
  if (work_ != nullptr)
    throw std::logic_error("ThreadPool::for_each was called from one of its threads");
  work_ = &work;
  next_ = 0;
  end_ = count;
  changed_.notify_all();
  work_through(lock);
  changed_.wait(lock, [this] { return busy_ == 0; });
  work_ = nullptr;
  end_ = 0;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

}  // namespace bitflock
