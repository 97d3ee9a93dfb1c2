#include <ATen/TensorOperators.h>

#include "bitflock/graph/flow.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/train/features.h"

namespace bitflock {
namespace {

class Distill : public Task {
 public:
  explicit Distill(bool picks) : picks_(picks) {}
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
    return relative_error(tensors, teachers) * static_cast<double>(tensors.size());
  }

  [[nodiscard]] Tally tally(const Tensors& /*outputs*/, const Tensors& /*reference*/,
                            const Slice& /*slice*/) const override {
    return {};
  }
  [[nodiscard]] Metrics metrics(const Tally& /*total*/) const override { return {}; }

  // Which of two neighbouring candidates wins is all one to a tail that picks the best, yet it
  // would be most of the error in their scores.
  [[nodiscard]] Tensors parts(const Tensors& tensors) const override {
    Tensors sorted = tensors;
    for (at::Tensor& tensor : sorted) {
      if (!picks_ || tensor.dim() < 2 || tensor.dim() > 3) continue;
      const std::int64_t candidates = tensor.size(-1) > tensor.size(1) ? -1 : 1;
      tensor = std::get<0>(tensor.cpu().sort(candidates));
    }
    return sorted;
  }

 private:
  bool picks_;
};

}  // namespace

std::unique_ptr<Task> distill_task(bool picks) { return std::make_unique<Distill>(picks); }

}  // namespace bitflock
