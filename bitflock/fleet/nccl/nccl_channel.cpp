// The part of the CUDA module that exchanges. Its communicator never blocks, since NCCL allows an
// abort only while no other thread is inside one of its calls.

#include <nccl.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "bitflock/base/error.h"
#include "bitflock/fleet/gpu_channel.h"

namespace bitflock {
namespace {

// The default one, in which the buffers were filled and will be read.
constexpr std::nullptr_t kStream = nullptr;

void check(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  throw RunError("NCCL failed: {}{}{}", ncclGetErrorString(result), detail.empty() ? "" : "; ",
                 detail.substr(0, detail.find('\n')));
}

class NcclChannel : public GpuChannel {
 public:
  explicit NcclChannel(const Plan& plan) : plan_(plan) {}

  [[nodiscard]] int rank() const override { return plan_.rank; }
  [[nodiscard]] int size() const override { return plan_.size; }
  [[nodiscard]] c10::Device memory() const override { return plan_.gpu->traits().device; }

  [[nodiscard]] Id new_id() override {
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id));
    return std::bit_cast<Id>(id);
  }

  void connect(const Id& id) override {
    config_.blocking = 0;
    complete([&] {
      check(ncclCommInitRankConfig(&communicator_, size(), std::bit_cast<ncclUniqueId>(id), rank(),
                                   &config_));
    });
  }

  void all_gather(std::byte* buffer, const Parts& parts) override {
    const int each = parts.sizes.front();
    if (std::ranges::count(parts.sizes, each) != size())
      throw std::logic_error("NCCL gathers only parts of one size");
    complete([&] {
      check(ncclAllGather(buffer + parts.offsets[rank()], buffer, each, ncclUint8, communicator_,
                          kStream));
    });
  }

  // Outside a group, two workers that both send first would wait for each other.
  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& received_parts) override {
    complete([&] {
      check(ncclGroupStart());
      for (int peer = 0; peer < size(); ++peer) {
        if (const int count = sent_parts.sizes[peer]; count > 0)
          check(ncclSend(sent + sent_parts.offsets[peer], count, ncclUint8, peer, communicator_,
                         kStream));
        if (const int count = received_parts.sizes[peer]; count > 0)
          check(ncclRecv(received + received_parts.offsets[peer], count, ncclUint8, peer,
                         communicator_, kStream));
      }
      check(ncclGroupEnd());
    });
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    if (communicator_ != nullptr) ncclCommAbort(std::exchange(communicator_, nullptr));
  }

 private:
  [[nodiscard]] std::unique_lock<std::mutex> lock_unless_aborted() {
    std::unique_lock lock(mutex_);
    if (aborted_) throw RunError("the exchange between the GPUs was aborted");
    return lock;
  }

  // The stream says nothing until NCCL has queued the work, and would never report a lost peer.
  void complete(const std::function<void()>& start) {
    {
      const auto lock = lock_unless_aborted();
      start();
    }
    plan_.wait_until([this] {
      const auto lock = lock_unless_aborted();
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(communicator_, &state));
      check(state);
      return state == ncclSuccess && plan_.gpu->is_idle();
    });
  }

  Plan plan_;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
  bool aborted_ = false;
};

}  // namespace
}  // namespace bitflock

bitflock::GpuChannel* bitflock_open_nccl(const bitflock::GpuChannel::Plan& plan) {
  return new bitflock::NcclChannel(plan);
}
