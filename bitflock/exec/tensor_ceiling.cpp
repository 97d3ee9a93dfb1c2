#include "bitflock/exec/tensor_ceiling.h"

#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>

#include <cstdint>
#include <utility>

namespace bitflock {
namespace {

constexpr std::size_t kMebibyte = 1U << 20U;

thread_local std::size_t most_bytes = SIZE_MAX;

class CheckingAllocator final : public c10::Allocator {
 public:
  CheckingAllocator() noexcept : plain_(c10::GetCPUAllocator()) { c10::SetCPUAllocator(this); }
  CheckingAllocator(const CheckingAllocator&) = delete;
  CheckingAllocator& operator=(const CheckingAllocator&) = delete;
  ~CheckingAllocator() override { c10::SetCPUAllocator(plain_); }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes > most_bytes)
      throw TensorCeiling::Passed(
          fmt::format("it makes a tensor of {} MiB, over the limit of {} MiB",
                      (bytes - 1) / kMebibyte + 1, most_bytes / kMebibyte));
    return plain_->allocate(bytes);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return plain_->raw_deleter(); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    plain_->copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* plain_;
};

// Before main, since LibTorch's allocator cannot be replaced safely once threads use it.
CheckingAllocator allocator;

}  // namespace

TensorCeiling::TensorCeiling(std::size_t mebibytes)
    : outer_(std::exchange(most_bytes, mebibytes * kMebibyte)) {}

TensorCeiling::~TensorCeiling() { most_bytes = outer_; }

}  // namespace bitflock
