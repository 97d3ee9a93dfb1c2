#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "bitflock/graph/flow.h"
#include "bitflock/tasks/dense/dense_loss.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/train/features.h"

namespace bitflock {
namespace {

using Counts = std::span<double>;
using Totals = std::span<const double>;

// A head's part of a tally. For classes it is what IoU needs of the confusion matrix: each class's
// hits, and its row's and its column's sum.
enum Count : std::uint8_t { kKnown, kHits, kSum, kCounts };

std::size_t counts_of(const DenseHead& head) {
  return kCounts * (has_classes(head.kind) ? head.class_count() : 1);
}

void count(MapKind kind, std::span<const float> found, std::span<const float> truths,
           Counts counts) {
  constexpr double kNear = 1.25;
  constexpr double kFinest = 1e-10;  // a PSNR of 100 dB
  if (kind == MapKind::image) {
    double noise = 0;
    for (std::size_t i = 0; i < truths.size(); ++i)
      noise += std::pow(double{found[i]} - truths[i], 2);
    counts[kKnown] += 1;
    counts[kSum] -= 10 * std::log10(std::max(kFinest, noise / static_cast<double>(truths.size())));
    return;
  }
  for (std::size_t i = 0; i < truths.size(); ++i) {
    if (truths[i] < 0) continue;
    if (kind == MapKind::depth) {
      counts[kKnown] += 1;
      counts[kHits] += found[i] < kNear * truths[i] && truths[i] < kNear * found[i] ? 1 : 0;
      counts[kSum] += std::abs(found[i] - truths[i]) / truths[i];
    } else {
      const std::size_t row = kCounts * static_cast<std::size_t>(truths[i]);
      counts[row + kKnown] += 1;
      counts[row + kHits] += found[i] == truths[i] ? 1 : 0;
      counts[kCounts * static_cast<std::size_t>(found[i]) + kSum] += 1;
    }
  }
}

void add_class_metrics(const DenseHead& head, Totals totals, const std::string& prefix,
                       Metrics& metrics) {
  Metrics by_class;
  double known = 0;
  double hits = 0;
  double sum = 0;
  for (std::int64_t label = 0; label < head.class_count(); ++label) {
    const Totals own = totals.subspan(kCounts * label);
    const double either = own[kKnown] + own[kSum] - own[kHits];
    if (either == 0) continue;
    const std::string name = head.classes.empty() ? std::to_string(label) : head.classes[label];
    sum += by_class
               .emplace_back(fmt::format("iou{}{}{}", kOfClass, prefix, name),
                             100 * own[kHits] / either)
               .second;
    known += own[kKnown];
    hits += own[kHits];
  }
  if (known == 0) return;
  metrics.emplace_back(prefix + "miou", sum / static_cast<double>(by_class.size()));
  metrics.emplace_back(prefix + "accuracy", 100 * hits / known);
  metrics.insert(metrics.end(), by_class.begin(), by_class.end());
}

class Dense : public Task {
 public:
  explicit Dense(std::vector<DenseHead> heads) : heads_(std::move(heads)) {}

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return network_outputs(graph);
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    Tensors losses;
    for (std::size_t i = 0; i < heads_.size(); ++i)
      losses.push_back(dense_loss(heads_[i], tensors[i], slice.targets[i]));
    return at::stack(losses);
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    return relative_error(tensors, teachers) * static_cast<double>(tensors.size());
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& /*reference*/,
                            const Slice& slice) const override {
    Tally tally;
    for (std::size_t i = 0; i < heads_.size(); ++i) {
      const DenseHead& head = heads_[i];
      tally.resize(tally.size() + counts_of(head));
      for (std::int64_t image = 0; image < std::ssize(slice.scenes); ++image) {
        const Scene& scene = slice.scenes[image];
        const at::Tensor& truth = scene.maps[i];
        if (!truth.defined()) continue;
        const at::Tensor found =
            head.result(head.maps(outputs[i])[image], scene.framing, {truth.size(1), truth.size(2)})
                .contiguous();
        count(head.kind, elements<float>(found), elements<float>(truth),
              std::span(tally).last(counts_of(head)));
      }
    }
    return tally;
  }

  [[nodiscard]] Metrics metrics(const Tally& total) const override {
    Metrics metrics;
    Totals rest = total;
    for (const DenseHead& head : heads_) {
      const Totals own = std::exchange(rest, rest.subspan(counts_of(head)));
      // The first head of these kinds has the plain names.
      const bool is_plain = (head.kind == MapKind::segmentation || head.kind == MapKind::image) &&
                            &head == &*std::ranges::find(heads_, head.kind, &DenseHead::kind);
      const std::string prefix = is_plain ? "" : head.name + "_";
      if (has_classes(head.kind)) {
        add_class_metrics(head, own, prefix, metrics);
      } else if (own[kKnown] > 0 && head.kind == MapKind::depth) {
        metrics.emplace_back(prefix + "accuracy", 100 * own[kHits] / own[kKnown]);
        metrics.emplace_back(prefix + "error", 100 * own[kSum] / own[kKnown]);
      } else if (own[kKnown] > 0) {
        metrics.emplace_back(prefix + "psnr", own[kSum] / own[kKnown]);
      }
    }
    return metrics;
  }

 private:
  std::vector<DenseHead> heads_;
};

}  // namespace

std::unique_ptr<Task> dense_task(std::vector<DenseHead> heads) {
  return std::make_unique<Dense>(std::move(heads));
}

}  // namespace bitflock
