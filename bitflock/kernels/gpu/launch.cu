#include "bitflock/kernels/gpu/kernel.h"

namespace bitflock::kernels::gpu {
namespace {

constexpr int kBlock = 256;

template <class Body>
__global__ void __launch_bounds__(kBlock) run_threads(const Body body) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (thread < thread_count(body)) run_thread(body, thread);
}

template <class Body>
void launch(const Body& body) {
  const auto blocks = static_cast<unsigned>(divide_up(thread_count(body), kBlock));
  if (blocks > 0) run_threads<<<blocks, kBlock>>>(body);
}

}  // namespace

void launch_with_cuda(const Kernel& kernel) {
  std::visit([](const auto& body) { launch(body); }, kernel.body);
}

}  // namespace bitflock::kernels::gpu
