#include "bitflock/fleet/transport.h"

#include <mpi.h>
#include <sys/prctl.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <thread>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

class LoneTransport : public Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] int local_size() const override { return 1; }
  void all_gather(std::byte* /*buffer*/, const Parts& /*parts*/) override {}
  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& /*received_parts*/) override {
    std::memcpy(received, sent, sent_parts.total());
  }
  [[noreturn]] void abort(const std::string& message) override { throw RunError("{}", message); }
};

// MPI's own waits spin, which takes the core from a worker that still computes.
void wait_politely(MPI_Request& request) {
  using std::chrono::microseconds;
  const auto start = std::chrono::steady_clock::now();
  int done = 0;
  while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) {
    if (std::chrono::steady_clock::now() - start > microseconds(500)) {
      std::this_thread::sleep_for(microseconds(50));
    }
  }
}

class MpiTransport : public Transport {
 public:
  MpiTransport() {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // no worker outlives its launcher
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &local_size_);
    MPI_Comm_free(&host);
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override { MPI_Finalize(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int local_size() const override { return local_size_; }

  void all_gather(std::byte* buffer, const Parts& parts) override {
    // Workers arrive at different times. Once all are here, the data moves at full speed.
    MPI_Request arrived = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &arrived);
    wait_politely(arrived);
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_BYTE, buffer, parts.sizes.data(), parts.offsets.data(),
                   MPI_BYTE, MPI_COMM_WORLD);
  }

  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& received_parts) override {
    MPI_Alltoallv(sent, sent_parts.sizes.data(), sent_parts.offsets.data(), MPI_BYTE, received,
                  received_parts.sizes.data(), received_parts.offsets.data(), MPI_BYTE,
                  MPI_COMM_WORLD);
  }

  [[noreturn]] void abort(const std::string& message) override {
    std::cerr << "error: " + message + "\n";
    MPI_Abort(MPI_COMM_WORLD, RunError::kStatus);
    std::_Exit(RunError::kStatus);
  }

 private:
  int rank_ = 0;
  int size_ = 1;
  int local_size_ = 1;
};

}  // namespace

Parts Parts::adjoining(const std::vector<std::size_t>& sizes) {
  Parts parts;
  std::size_t offset = 0;
  for (const std::size_t size : sizes) {
    if (offset + size > std::numeric_limits<int>::max()) {
      throw RunError("workers cannot exchange more than 2 GiB at once");
    }
    parts.offsets.push_back(static_cast<int>(offset));
    parts.sizes.push_back(static_cast<int>(size));
    offset += size;
  }
  return parts;
}

std::size_t Parts::total() const { return static_cast<std::size_t>(offsets.back()) + sizes.back(); }

bool started_by_launcher() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMIX_RANK") != nullptr ||
         std::getenv("PMI_RANK") != nullptr;
}

std::unique_ptr<Transport> lone_transport() { return std::make_unique<LoneTransport>(); }

std::unique_ptr<Transport> join_job() {
  return started_by_launcher() ? std::make_unique<MpiTransport>() : lone_transport();
}

}  // namespace bitflock
