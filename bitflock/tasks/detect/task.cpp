#include "bitflock/device/gpu.h"
#include "bitflock/graph/flow.h"
#include "bitflock/tasks/detect/average_precision.h"
#include "bitflock/tasks/detect/loss.h"
#include "bitflock/tasks/tasks.h"

namespace bitflock {
namespace {

// A tally has two sightings for each view: what was found, and what is there.
class Detect : public Task {
 public:
  Detect(Head head, Names classes, Thresholds thresholds)
      : head_(std::move(head)),
        priors_(head_.priors()),
        classes_(std::move(classes)),
        thresholds_(thresholds) {}

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return network_outputs(graph);
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    return detection_loss(head_, head_.rows(tensors), priors_beside(tensors[0]), slice.scenes);
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    return imitation_loss(head_, head_.rows(tensors), head_.rows(teachers),
                          priors_beside(tensors[0]));
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& /*reference*/,
                            const Slice& slice) const override {
    Tally tally;
    if (!slice.has_objects) return tally;
    const std::vector<Sighting> sightings = sightings_in(head_, outputs, slice.scenes, thresholds_);
    for (std::size_t i = 0; i < sightings.size(); ++i) {
      append_sighting(tally, sightings[i]);
      append_sighting(tally, {slice.scenes[i].view, slice.scenes[i].objects});
    }
    return tally;
  }

  void add(Tally& total, std::span<const double> next) const override {
    total.insert(total.end(), next.begin(), next.end());
  }

  [[nodiscard]] Metrics metrics(const Tally& total) const override {
    if (total.empty()) return {};
    AveragePrecision precision;
    std::vector<Sighting> found;
    Objects truths;
    for (std::span<const double> rest = total; !rest.empty();) {
      found.push_back(take_sighting(rest));
      std::ranges::copy(take_sighting(rest).objects, std::back_inserter(truths));
      if (found.back().view.is_last())
        precision.add_image(merge_sightings(std::exchange(found, {}), thresholds_),
                            std::exchange(truths, {}));
    }
    const auto by_class = precision.by_class();
    Metrics metrics = {{"ap50", 0}, {"ap", 0}};
    for (const auto& [label, figures] : by_class) {
      metrics[0].second += 100 * figures.at_half / static_cast<double>(by_class.size());
      metrics[1].second += 100 * figures.mean / static_cast<double>(by_class.size());
      const std::string name =
          kOfClass + (classes_.empty() ? std::to_string(label) : classes_[label]);
      metrics.insert(metrics.end(),
                     {{"ap50" + name, 100 * figures.at_half}, {"ap" + name, 100 * figures.mean}});
    }
    return metrics;
  }

 private:
  [[nodiscard]] at::Tensor priors_beside(const at::Tensor& tensor) const {
    return priors_.defined() ? to_device(priors_, tensor.device()) : priors_;
  }

  Head head_;
  at::Tensor priors_;
  Names classes_;
  Thresholds thresholds_;
};

}  // namespace

std::unique_ptr<Task> detect_task(Head head, Names classes, Thresholds thresholds) {
  return std::make_unique<Detect>(std::move(head), std::move(classes), thresholds);
}

}  // namespace bitflock
