#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/graph/flow.h"
#include "bitflock/tasks/tasks.h"

namespace bitflock {
namespace {

class Distill : public Task {
 public:
  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return network_outputs(graph);
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& /*tensors*/,
                                      const Slice& /*slice*/) const override {
    throw InputError("task distill has no labels to learn from; leave train.distill at 1");
  }

  // Each output's error relative to its power, so that small outputs count as much as large ones.
  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    constexpr double kSilent = 1e-12;
    at::Tensor loss = at::scalar_tensor(0, tensors[0].device());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors[i].is_floating_point()) continue;
      const at::Tensor noise = (tensors[i] - teachers[i]).square().mean();
      loss = loss + noise / (teachers[i].square().mean() + kSilent) * tensors[i].size(0);
    }
    return loss;
  }

  [[nodiscard]] Tally tally(const Tensors& /*outputs*/, const Tensors& /*reference*/,
                            const Slice& /*slice*/) const override {
    return {};
  }
  [[nodiscard]] Metrics metrics(const Tally& /*total*/) const override { return {}; }
  [[nodiscard]] std::vector<std::string> describe(const Graph& /*graph*/,
                                                  const Tensors& /*outputs*/) const override {
    return {};
  }
};

}  // namespace

std::unique_ptr<Task> distill_task() { return std::make_unique<Distill>(); }

}  // namespace bitflock
