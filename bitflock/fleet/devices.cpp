// Which device each worker computes on, and which way its sums then take.

#include <algorithm>
#include <set>

#include "bitflock/fleet/fleet.h"
#include "bitflock/fleet/gpu_channel.h"
#include "bitflock/fleet/watch.h"

namespace bitflock {
namespace {

// A worker's answer begins with one of these.
constexpr char kHasGpu = '+';  // its id follows
constexpr char kHasNone = '-';
constexpr char kCannotUse = '!';  // the reason follows

std::string look_for_gpu(int local_rank, bool required) {
  if (!required && !gpu_absence().empty()) return {kHasNone};
  try {
    return kHasGpu + open_gpu(local_rank).traits().id;
  } catch (const InputError& error) {
    if (required) throw InputError("--device cuda: {}; --device cpu needs no GPU", error.what());
    return kCannotUse + std::string(error.what());
  }
}

void wait_for_others(const std::function<bool()>& is_done) {
  const Waiting waiting;
  wait_politely(is_done);
}

}  // namespace

void Fleet::take_device(const std::string& wanted) {
  if (wanted == "cpu") return;
  set_activity("opening the GPU");
  const auto hosts = std::span(transport_->hosts());
  const int rank = transport_->rank();
  const auto local_rank = static_cast<int>(std::ranges::count(hosts.first(rank), hosts[rank]));
  const auto answers = ask_each([&] { return look_for_gpu(local_rank, wanted == "cuda"); });
  set_activity("starting");

  std::set<std::string> ids;
  for (const auto& [worker, answer] : answers) ids.insert(answer);
  if (ids == std::set<std::string>{{kHasNone}}) return;
  for (const auto& [worker, answer] : answers) {
    if (answer.front() == kHasGpu) continue;
    voice_->note(fmt::format("warning: the run takes the CPU, since {} has no GPU to use{}{}",
                             worker, answer.front() == kHasNone ? "" : ": ", answer.substr(1)));
    return;
  }
  gpus_ = std::ssize(ids);
  device_ = this_gpu()->traits().device;
  // One thread keeps a GPU busy, and its exchanges queue up behind its work anyway.
  threads_ = std::make_unique<ThreadPool>(1);
  computing_threads_ = transport_->size();
  overlaps_ = false;
}

std::string_view Fleet::describe_exchange() const {
  if (gpus_ == 0) return "MPI";
  return gpus_ == transport_->size() ? "NCCL" : "MPI, since workers share a GPU";
}

Channel& Fleet::channel_for(at::Device memory) {
  if (memory.is_cpu() || gpus_ < transport_->size()) return *transport_;
  if (nccl_) return *nccl_;
  const auto open =
      reinterpret_cast<decltype(&bitflock_open_nccl)>(module_function("bitflock_open_nccl"));
  // At a run's end all data has arrived, and an abort alone waits for no other worker.
  nccl_.reset(open({transport_->rank(), transport_->size(), this_gpu(), wait_for_others}),
              [](GpuChannel* channel) {
                channel->abort();
                delete channel;
              });
  Watch::get().before_ending([weak = std::weak_ptr(nccl_)] {
    if (const auto channel = weak.lock()) channel->abort();
  });
  GpuChannel::Id id = transport_->rank() == 0 ? nccl_->new_id() : GpuChannel::Id{};
  std::vector<std::size_t> from_first(transport_->size());
  from_first.front() = id.size();
  transport_->all_gather(reinterpret_cast<std::byte*>(id.data()), Parts::adjoining(from_first));
  nccl_->connect(id);
  return *nccl_;
}

}  // namespace bitflock
