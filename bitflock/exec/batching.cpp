#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "bitflock/base/random.h"
#include "bitflock/exec/executor.h"

namespace bitflock {
namespace {

at::Tensor noise_like(const at::Tensor& example, std::int64_t count) {
  Ints sizes = example.sizes().vec();
  sizes[0] = count;
  at::Tensor noise = at::empty(sizes, at::kFloat);
  Random random(Key(0).with(Purpose::probe));
  for (float& value : elements<float>(noise)) value = static_cast<float>(2 * random.uniform() - 1);
  return noise;
}

bool agree(const at::Tensor& left, const at::Tensor& right) {
  if (left.sizes() != right.sizes()) return false;
  if (left.numel() == 0) return true;
  // Kernels for another batch size may add in another order.
  const at::Tensor expected = right.to(at::kFloat);
  return (left.to(at::kFloat) - expected).abs().max().item<float>() <=
         1e-3F * expected.abs().max().item<float>();
}

}  // namespace

Batching probe_batching(const Graph& graph, Runtime runtime, const at::Tensor& example,
                        Lanes& lanes) {
  const Port& input = graph.inputs.front();
  const auto run_with = [&](Batching batching, std::int64_t count) {
    runtime.batching = batching;
    const Executor executor(graph, runtime);
    return executor.run(executor.prepare(lanes), {{input.name, noise_like(example, count)}});
  };
  std::int64_t baked = input.shape && !input.shape->empty() ? input.shape->front().size : -1;
  if (baked < 0) {
    try {
      const Tensors pair = run_with({}, 2);
      if (pair.front().dim() > 0 && pair.front().size(0) == 2) return {};
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the run below reports it
    }
    baked = 1;  // people rename the input's batch axis, and leave a 1 inside the graph
  }
  const Batching in_pieces{baked, false};
  const Tensors expected = run_with(in_pieces, baked + 1);
  try {
    const Batching at_once{baked, true};
    if (std::ranges::equal(run_with(at_once, baked + 1), expected, agree)) return at_once;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): then pieces it is
  }
  return in_pieces;
}

}  // namespace bitflock
