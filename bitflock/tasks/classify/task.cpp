#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/classify/classify.h"

namespace bitflock {
namespace {

constexpr std::int64_t kTop = 5;

enum Count : std::uint8_t { kLabelled, kTop1, kTop5, kCompared, kAgreeing, kCounts };

at::Tensor rows_of(const at::Tensor& scores) { return scores.reshape({scores.size(0), -1}); }

// A lone logit is that of the second of two classes.
at::Tensor with_both_classes(const at::Tensor& logits) {
  return logits.size(1) > 1 ? logits : at::cat({logits * 0, logits}, 1);
}

// Some exporters spell a softmax out.
bool sums_to_one(const at::Tensor& rows) {
  return rows.size(1) > 1 && rows.min().item<double>() >= 0 &&
         (rows.sum(1) - 1).abs().max().item<double>() < 1e-3;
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
  explicit Classify(const Graph& graph) {
    const Node* activation = final_activation(graph, network_outputs(graph).front());
    gives_probabilities_ = activation != nullptr;
    has_sigmoid_ = activation != nullptr && activation->op == "Sigmoid";
  }

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    const Node* activation = final_activation(graph, network_outputs(graph).front());
    return {activation != nullptr ? activation->inputs[0] : network_outputs(graph).front()};
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    const at::Tensor logits = with_both_classes(rows_of(tensors[0]));
    // LibTorch counts its nll_loss among those that are not deterministic on a GPU.
    const at::Tensor is_other =
        at::arange(logits.size(1), slice.labels.options()) != slice.labels.unsqueeze(1);
    // Each of several sigmoids answers for its own class.
    if (has_sigmoid_ && rows_of(tensors[0]).size(1) > 1)
      return at::softplus(logits).sum() - logits.masked_fill(is_other, 0).sum();
    return -logits.log_softmax(1).masked_fill(is_other, 0).sum();
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    // On the logits themselves. A divergence of probabilities would let the small ones drift.
    return (rows_of(tensors[0]) - rows_of(teachers[0])).square().mean(1).sum();
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& reference,
                            const Slice& slice) const override {
    const at::Tensor scores = scores_in(outputs);
    Tally tally(kCounts);
    if (slice.labels.defined()) {
      const at::Tensor ranks = rank_of_labels(scores, slice.labels);
      tally[kLabelled] = static_cast<double>(slice.size());
      tally[kTop1] = (ranks == 0).sum().item<double>();
      tally[kTop5] = (ranks < kTop).sum().item<double>();
    }
    if (!reference.empty()) {
      tally[kCompared] = static_cast<double>(slice.size());
      tally[kAgreeing] = (scores.argmax(1) == scores_in(reference).argmax(1)).sum().item<double>();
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

  [[nodiscard]] Slice labelled_by(const Tensors& outputs, Slice slice) const override {
    slice.labels = scores_in(outputs).argmax(1);
    return slice;
  }

  // The lead of the float model's first class over the next few. An answer changes where an error
  // is larger than the first of those, which at this ratio is so for about one image in forty.
  [[nodiscard]] std::vector<Stake> stakes(const Tensors& tensors,
                                          const Tensors& exact) const override {
    constexpr double kDecibels = 21;
    const at::Tensor truth = with_both_classes(rows_of(exact[0]));
    const at::Tensor order = truth.argsort(true, 1, true).slice(1, 0, kTop);
    const auto leads = [&](const at::Tensor& logits) {
      const at::Tensor best = logits.gather(1, order);
      return best.narrow(1, 0, 1) - best.slice(1, 1);
    };
    return {stake_at(kDecibels,
                     leads(with_both_classes(rows_of(tensors[0]))) / std::sqrt(order.size(1) - 1),
                     leads(truth).narrow(1, 0, 1))};
  }

  [[nodiscard]] std::vector<std::vector<double>> misfits(const Tensors& outputs,
                                                         const Slice& slice) const override {
    constexpr double kLargest = 1e30;
    at::Tensor logits = scores_in(outputs).cpu().to(at::kDouble);
    if (gives_probabilities_ || sums_to_one(logits)) logits = (logits + 1 / kLargest).log();
    logits = logits.nan_to_num(0, kLargest, -kLargest);
    const at::Tensor labels = slice.labels.cpu().unsqueeze(1);
    std::vector<std::vector<double>> rows(slice.size());
    for (int half_octaves = -24; half_octaves <= 6; ++half_octaves) {
      const at::Tensor fits =
          (logits * std::exp2(half_octaves / 2.0)).log_softmax(1).gather(1, labels);
      for (std::size_t i = 0; i < rows.size(); ++i)
        rows[i].push_back(-fits.const_data_ptr<double>()[i]);
    }
    return rows;
  }

  [[nodiscard]] Ints confusions(const Tensors& outputs, const Slice& slice) const override {
    const at::Tensor answers = scores_in(outputs).cpu().argmax(1, true);
    return to_ints(at::cat({slice.labels.cpu().unsqueeze(1), answers}, 1).flatten());
  }

  [[nodiscard]] Json describe(const Tensors& outputs, const Names& classes) const {
    const at::Tensor scores = scores_in(outputs).cpu();
    const auto [sorted, order] =
        (gives_probabilities_ || sums_to_one(scores) ? scores : scores.softmax(1))
            .sort(std::optional(true), 1, true);
    Json descriptions = Json::array();
    for (std::int64_t image = 0; image < scores.size(0); ++image) {
      Json top;
      for (std::int64_t place = 0; place < std::min(kTop, scores.size(1)); ++place) {
        const auto index = order[image][place].item<std::int64_t>();
        top.push_back({{"class", index},
                       {"name", classes.empty() ? std::to_string(index) : classes.at(index)},
                       {"probability", sorted[image][place].item<double>()}});
      }
      Json description = top.front();
      description["top"] = top;
      descriptions.push_back(description);
    }
    return descriptions;
  }

 private:
  // A row for each image, with a score for each class.
  [[nodiscard]] at::Tensor scores_in(const Tensors& outputs) const {
    const at::Tensor rows = rows_of(outputs[0]);
    if (rows.size(1) == 1 && gives_probabilities_) return at::cat({1 - rows, rows}, 1);
    return with_both_classes(rows);
  }

  bool gives_probabilities_;
  bool has_sigmoid_;
};

}  // namespace

std::unique_ptr<Task> classify_task(const Graph& graph) {
  return std::make_unique<Classify>(graph);
}

ClassReader class_reader(const Graph& graph, const Names& classes) {
  return [task = Classify(graph), classes](const Tensors& outputs) {
    return task.describe(outputs, classes);
  };
}

}  // namespace bitflock
