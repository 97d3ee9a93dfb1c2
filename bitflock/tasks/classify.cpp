#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <nlohmann/json.hpp>

#include "bitflock/graph/flow.h"
#include "bitflock/tasks/tasks.h"

namespace bitflock {
namespace {

constexpr std::int64_t kTop = 5;

enum Count : std::uint8_t { kLabelled, kTop1, kTop5, kCompared, kAgreeing, kCounts };

at::Tensor rows_of(const at::Tensor& scores) { return scores.flatten(1); }

// The Softmax that ends the graph, apart from reshaping and rounding; null if the output is logits.
const Node* final_softmax(const Graph& graph) {
  const Links links(graph);
  const Node* node = links.producer(network_outputs(graph).front());
  while (node != nullptr &&
         node->is_any_of({"Identity", "Reshape", "Flatten", "Squeeze", kQuantizer})) {
    node = links.producer(node->inputs[0]);
  }
  return node != nullptr && node->op == "Softmax" ? node : nullptr;
}

// How many classes come before the label's. Of equal scores the lower class wins, as with argmax.
at::Tensor rank_of_labels(const at::Tensor& scores, const at::Tensor& labels) {
  const at::Tensor column = labels.unsqueeze(1);
  const at::Tensor own = scores.gather(1, column);
  const at::Tensor earlier = at::arange(scores.size(1), labels.options()) < column;
  // Negated, so that a NaN counts against the label.
  const at::Tensor behind =
      (scores < own).logical_or((scores == own).logical_and(earlier.logical_not()));
  return behind.logical_not().sum(1);
}

class Classify : public Task {
 public:
  explicit Classify(Names classes) : classes_(std::move(classes)) {}

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    const Node* softmax = final_softmax(graph);
    return {softmax != nullptr ? softmax->inputs[0] : network_outputs(graph).front()};
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    // LibTorch counts its nll_loss among those that are not deterministic on a GPU.
    const at::Tensor scores = rows_of(tensors[0]).log_softmax(1);
    const at::Tensor classes = at::arange(scores.size(1), slice.labels.options());
    return -scores.masked_fill(classes != slice.labels.unsqueeze(1), 0).sum();
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    // On the logits themselves. A divergence of probabilities would let the small ones drift.
    return (rows_of(tensors[0]) - rows_of(teachers[0])).square().mean(1).sum();
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& reference,
                            const Slice& slice) const override {
    const at::Tensor scores = rows_of(outputs[0]);
    Tally tally(kCounts);
    if (slice.labels.defined()) {
      const at::Tensor ranks = rank_of_labels(scores, slice.labels);
      tally[kLabelled] = static_cast<double>(slice.size());
      tally[kTop1] = (ranks == 0).sum().item<double>();
      tally[kTop5] = (ranks < kTop).sum().item<double>();
    }
    if (!reference.empty()) {
      tally[kCompared] = static_cast<double>(slice.size());
      tally[kAgreeing] = (scores.argmax(1) == rows_of(reference[0]).argmax(1)).sum().item<double>();
    }
    return tally;
  }

  [[nodiscard]] Metrics metrics(const Tally& total) const override {
    Metrics metrics;
    if (total[kLabelled] > 0) {
      metrics = {{"top1", 100 * total[kTop1] / total[kLabelled]},
                 {"top5", 100 * total[kTop5] / total[kLabelled]}};
    }
    if (total[kCompared] > 0)
      metrics.emplace_back("agreement", 100 * total[kAgreeing] / total[kCompared]);
    return metrics;
  }

  [[nodiscard]] std::vector<std::string> describe(const Graph& graph,
                                                  const Tensors& outputs) const override {
    const at::Tensor scores = rows_of(outputs[0]).cpu();
    const auto [sorted, order] = (final_softmax(graph) != nullptr ? scores : scores.softmax(1))
                                     .sort(std::optional(true), 1, true);
    std::vector<std::string> descriptions;
    for (std::int64_t image = 0; image < scores.size(0); ++image) {
      nlohmann::ordered_json top;
      for (std::int64_t place = 0; place < std::min(kTop, scores.size(1)); ++place) {
        const auto index = order[image][place].item<std::int64_t>();
        top.push_back({{"class", index},
                       {"name", classes_.empty() ? std::to_string(index) : classes_.at(index)},
                       {"probability", sorted[image][place].item<double>()}});
      }
      nlohmann::ordered_json description = top.front();
      description["top"] = top;
      descriptions.push_back(description.dump());
    }
    return descriptions;
  }

 private:
  Names classes_;
};

}  // namespace

std::unique_ptr<Task> classify_task(Names classes) {
  return std::make_unique<Classify>(std::move(classes));
}

std::optional<std::int64_t> class_count(const Tensors& outputs) {
  if (outputs.size() != 1 || !outputs[0].is_floating_point() || outputs[0].dim() < 2)
    return std::nullopt;
  const at::Tensor scores = outputs[0].squeeze();
  return scores.dim() == 1 ? std::optional(scores.size(0)) : std::nullopt;
}

}  // namespace bitflock
