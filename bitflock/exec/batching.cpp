#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "bitflock/exec/executor.h"
#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

at::Tensor noise_like(const at::Tensor& example, std::int64_t count) {
  Ints sizes = example.sizes().vec();
  sizes[0] = count;
  // Anything but an image or a feature map may be a size or an index, which noise would break.
  const bool is_pixels = example.is_floating_point() || example.scalar_type() == at::kByte;
  if (!is_pixels || example.dim() < 3) return example.expand(sizes);
  at::Tensor noise = at::empty(sizes, at::kFloat);
  Random random(Key(0).with(Purpose::probe));
  for (float& value : elements<float>(noise)) value = static_cast<float>(2 * random.uniform() - 1);
  return (example.is_floating_point() ? noise : noise.abs() * 255).to(example.scalar_type());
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

Batching probe_batching(const Graph& graph, Runtime runtime, const Feeds& example,
                        ThreadPool& threads) {
  const Names outputs = network_outputs(graph);
  const auto run_with = [&](Batching batching, std::int64_t count) {
    runtime.batching = batching;
    const Executor executor(graph, runtime, {.wanted = outputs});
    Feeds feeds;
    for (const auto& [name, sample] : example) feeds[name] = noise_like(sample, count);
    return executor.run(executor.prepare(threads), feeds);
  };
  const Port& input = main_input(graph);
  std::int64_t baked = input.shape && has_batch_axis(graph, input) ? input.shape->front().size : -1;
  const bool all_have_it = std::ranges::all_of(graph.inputs, [&](const Port& port) {
    return !example.contains(port.name) || has_batch_axis(graph, port);
  });
  if (!all_have_it) {
    const Batching singly{std::max<std::int64_t>(baked, 1), false};
    run_with(singly, 1);
    return singly;
  }
  if (baked < 0) {
    // Two counts, since an output without a batch axis may have either as its first size.
    const auto has_rows = [&](std::int64_t count) {
      return std::ranges::all_of(run_with({}, count), [&](const at::Tensor& output) {
        return output.dim() > 0 && output.size(0) == count;
      });
    };
    try {
      if (has_rows(2) && has_rows(1)) return {};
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
