#include "bitflock/fleet/transport.h"

#include <sys/prctl.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <csignal>
#include <cstdlib>

#include "bitflock/base/error.h"
#include "bitflock/fleet/heartbeat.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/watch.h"

namespace bitflock {
namespace {

class LoneTransport : public Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] const std::vector<std::string>& hosts() const override { return hosts_; }
  void all_gather(std::byte* /*buffer*/, const Parts& /*parts*/) override {}
  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& /*received_parts*/) override {
    std::memcpy(received, sent, sent_parts.total());
  }
  [[noreturn]] void abort(const std::string& message) override { throw RunError("{}", message); }

 private:
  std::vector<std::string> hosts_ = {host_name()};
};

std::vector<std::string> gather_hosts(int size) {
  using Name = std::array<char, 256>;
  Name own{};
  host_name().copy(own.data(), own.size() - 1);
  std::vector<Name> all(size);
  const Mpi& mpi = Mpi::get();
  mpi.allgather(own.data(), own.size(), mpi.byte, all.data(), own.size(), mpi.byte, mpi.world);
  std::vector<std::string> hosts;
  for (const Name& name : all) hosts.emplace_back(name.data());
  return hosts;
}

class MpiTransport : public Transport {
 public:
  MpiTransport() {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // no worker outlives its launcher
    int provided = 0;
    mpi_.init_thread(nullptr, nullptr, Mpi::kThreadMultiple, &provided);
    if (provided < Mpi::kThreadMultiple)
      throw RunError("this MPI library lacks MPI_THREAD_MULTIPLE, so workers cannot be watched");
    int size = 0;
    mpi_.comm_rank(mpi_.world, &rank_);
    mpi_.comm_size(mpi_.world, &size);
    hosts_ = gather_hosts(size);
    heartbeat_ = std::make_unique<Heartbeat>(rank_, size);
    Watch::get().joined(hosts_, [] { Mpi::get().abort(Mpi::get().world, RunError::kStatus); });
    heartbeat_->start();
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    if (std::uncaught_exceptions() > 0) return;  // the others are not leaving
    heartbeat_->say_goodbye();
    mpi_.finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<std::string>& hosts() const override { return hosts_; }

  void all_gather(std::byte* buffer, const Parts& parts) override {
    const Waiting waiting;
    // Workers arrive at different times. Once all are here, the data moves at full speed.
    Mpi::Handle arrived = mpi_.no_request;
    mpi_.ibarrier(mpi_.world, &arrived);
    wait_politely([&] {  // MPI's own waits spin
      int done = 0;
      return mpi_.test(&arrived, &done, nullptr) != 0 || done != 0;
    });
    const auto* in_place = std::bit_cast<const void*>(Mpi::kInPlace);
    mpi_.allgatherv(in_place, 0, mpi_.byte, buffer, parts.sizes.data(), parts.offsets.data(),
                    mpi_.byte, mpi_.world);
  }

  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& received_parts) override {
    const Waiting waiting;
    mpi_.alltoallv(sent, sent_parts.sizes.data(), sent_parts.offsets.data(), mpi_.byte, received,
                   received_parts.sizes.data(), received_parts.offsets.data(), mpi_.byte,
                   mpi_.world);
  }

  [[noreturn]] void abort(const std::string& message) override { Watch::get().end_run(message); }

 private:
  const Mpi& mpi_ = Mpi::get();
  int rank_ = 0;
  std::vector<std::string> hosts_;
  std::unique_ptr<Heartbeat> heartbeat_;
};

}  // namespace

Parts Parts::adjoining(const std::vector<std::size_t>& sizes) {
  Parts parts;
  std::size_t offset = 0;
  for (const std::size_t size : sizes) {
    if (offset + size > std::numeric_limits<int>::max())
      throw RunError("workers cannot exchange more than 2 GiB at once");
    parts.offsets.push_back(static_cast<int>(offset));
    parts.sizes.push_back(static_cast<int>(size));
    offset += size;
  }
  return parts;
}

std::size_t Parts::total() const { return static_cast<std::size_t>(offsets.back()) + sizes.back(); }

// The naps grow with the wait, so they add about a hundredth to it.
void wait_politely(const std::function<bool()>& is_done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!is_done()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 500us)
      std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 100, 50us, 20ms));
  }
}

std::optional<int> rank_in_job() {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  // A step of one task, such as an interactive shell, is only a place to start workers in.
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  if (rank == nullptr && (tasks == nullptr || std::string_view(tasks) != "1"))
    rank = std::getenv("PMIX_RANK");
  return rank != nullptr ? std::optional(static_cast<int>(std::strtol(rank, nullptr, 10)))
                         : std::nullopt;
}

std::unique_ptr<Transport> lone_transport() { return std::make_unique<LoneTransport>(); }

std::unique_ptr<Transport> join_job() {
  return rank_in_job() ? std::make_unique<MpiTransport>() : lone_transport();
}

}  // namespace bitflock
