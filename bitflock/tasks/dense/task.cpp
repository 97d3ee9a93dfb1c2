#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/upsample_nearest2d.h>

#include "bitflock/exec/flow.h"
#include "bitflock/tasks/dense/dense.h"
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

// Classes of a few pixels are left out, since their IoU is all chance.
double shortfall_of(const DenseHead& head, Totals totals) {
  constexpr double kSamePicture = 40;  // dB
  constexpr double kLeastShare = 0.01;
  double known = 0;
  for (std::size_t row = 0; row < counts_of(head); row += kCounts) known += totals[row + kKnown];
  if (known == 0) return 0;
  if (head.kind == MapKind::image) return kSamePicture - totals[kSum] / known;
  if (head.kind == MapKind::depth) return 100 * (1 - totals[kHits] / known);
  double sum = 0;
  double classes = 0;
  for (std::size_t row = 0; row < counts_of(head); row += kCounts) {
    const double either = totals[row + kKnown] + totals[row + kSum] - totals[row + kHits];
    if (either < kLeastShare * known) continue;
    sum += 1 - totals[row + kHits] / either;
    ++classes;
  }
  return 100 * sum / std::max(classes, 1.0);
}

// An image's own map, as training would compare the head with it.
at::Tensor target_of(const DenseHead& head, const at::Tensor& map, const Framing& framing) {
  const Size grid = head.grid();
  const Rect inside = Framing{Rect::of(head.input), Rect::of(grid)}.to_input(framing.in_input);
  const at::Tensor target = map.new_full({1, map.size(0), grid.height, grid.width}, -1);
  const at::Tensor part = target.slice(2, std::llround(inside.top), std::llround(inside.bottom))
                              .slice(3, std::llround(inside.left), std::llround(inside.right));
  if (part.numel() > 0)
    part.copy_(at::upsample_nearest2d(map.unsqueeze(0), {part.size(2), part.size(3)}));
  return target;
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

  [[nodiscard]] Slice labelled_by(const Tensors& outputs, Slice slice) const override {
    for (std::int64_t image = 0; image < std::ssize(slice.scenes); ++image) {
      Scene& scene = slice.scenes[image];
      for (std::size_t i = 0; i < heads_.size(); ++i) {
        const DenseHead& head = heads_[i];
        const at::Tensor found =
            head.result(head.maps(outputs[i])[image], scene.framing, head.size);
        scene.maps[i] =
            (head.kind == MapKind::depth ? found.masked_fill(found == 0, -1) : found).contiguous();
      }
    }
    return slice;
  }

  // That of the worst head.
  [[nodiscard]] std::optional<double> shortfall(const Tally& total) const override {
    double worst = 0;
    Totals rest = total;
    for (const DenseHead& head : heads_)
      worst =
          std::max(worst, shortfall_of(head, std::exchange(rest, rest.subspan(counts_of(head)))));
    return worst;
  }

  [[nodiscard]] std::vector<Stake> stakes(const Tensors& tensors,
                                          const Tensors& exact) const override {
    // A class need only win, a depth be right within a few percent, and a picture look the same.
    static const std::map<MapKind, double> decibels = {{MapKind::depth, 30}, {MapKind::image, 34}};
    std::vector<Stake> all = Task::stakes(tensors, exact);
    for (std::size_t i = 0; i < heads_.size(); ++i) {
      if (decibels.contains(heads_[i].kind))
        all[i] = stake_at(decibels.at(heads_[i].kind), tensors[i], exact[i]);
    }
    return all;
  }

  // Logarithms, so that heads and images count alike.
  [[nodiscard]] std::vector<std::vector<double>> misfits(const Tensors& outputs,
                                                         const Slice& slice) const override {
    constexpr double kMost = 1e30;
    std::vector<std::vector<double>> rows;
    for (std::int64_t image = 0; image < std::ssize(slice.scenes); ++image) {
      const Scene& scene = slice.scenes[image];
      double& misfit = rows.emplace_back(1)[0];
      for (std::size_t i = 0; i < heads_.size(); ++i) {
        if (!scene.maps[i].defined()) continue;
        const at::Tensor loss = dense_loss(heads_[i], outputs[i].narrow(0, image, 1).cpu(),
                                           target_of(heads_[i], scene.maps[i], scene.framing));
        misfit += std::log1p(loss.nan_to_num(kMost, kMost).item<double>());
      }
    }
    return rows;
  }

 private:
  std::vector<DenseHead> heads_;
};

}  // namespace

std::unique_ptr<Task> dense_task(std::vector<DenseHead> heads) {
  return std::make_unique<Dense>(std::move(heads));
}

}  // namespace bitflock
