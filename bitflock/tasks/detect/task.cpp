#include "bitflock/exec/flow.h"
#include "bitflock/tasks/detect/average_precision.h"
#include "bitflock/tasks/detect/detect.h"
#include "bitflock/tasks/detect/loss.h"

namespace bitflock {
namespace {

// The first of the `others` that lies on the object; else null.
const Object* first_on(const Object& object, const Objects& others, bool of_its_class) {
  const auto found = std::ranges::find_if(others, [&](const Object& other) {
    return (!of_its_class || other.label == object.label) && overlap(other.box, object.box) >= 0.5;
  });
  return found == others.end() ? nullptr : &*found;
}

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

  [[nodiscard]] Slice labelled_by(const Tensors& outputs, Slice slice) const override {
    // Each input is an image of its own, so any tiles will do.
    slice.scenes.assign(slice.size(),
                        {View::whole(head_.input), {Rect::of(head_.input), Rect::of(head_.input)}});
    slice.has_objects = true;
    for (std::size_t i = 0; Sighting& sighting : sure_sightings(outputs, slice))
      slice.scenes[i++].objects = std::move(sighting.objects);
    return slice;
  }

  [[nodiscard]] std::optional<double> shortfall(const Tally& total) const override {
    const bool has_objects = metrics(total).size() > 2;
    return has_objects ? Task::shortfall(total) : std::nullopt;
  }

  // Beside boxes in pixels, no error in the scores would show.
  [[nodiscard]] Tensors parts(const Tensors& tensors) const override {
    const at::Tensor rows = head_.rows(tensors);
    at::Tensor scores = head_.probabilities(rows.narrow(2, head_.first_class(), head_.classes));
    if (head_.has_objectness()) scores = scores * head_.probabilities(rows.narrow(2, 4, 1));
    return {rows.narrow(2, 0, 4), scores};
  }

  [[nodiscard]] std::vector<Stake> stakes(const Tensors& tensors,
                                          const Tensors& exact) const override {
    return {
        imitation_stake(head_, head_.rows(tensors), head_.rows(exact), priors_beside(tensors[0]))};
  }

  // Brier's score: an object should get a box that scores 1, and any other box should score 0.
  [[nodiscard]] std::vector<std::vector<double>> misfits(const Tensors& outputs,
                                                         const Slice& slice) const override {
    std::vector<std::vector<double>> rows;
    for (std::size_t i = 0;
         const Sighting& sighting : sightings_in(head_, outputs, slice.scenes, thresholds_)) {
      const Scene& scene = slice.scenes[i++];
      if (!scene.view.is_first()) continue;
      double misfit = 0;
      for (const Object& truth : scene.objects) {
        const Object* found = first_on(truth, sighting.objects, true);
        if (!truth.crowd) misfit += std::pow(1 - (found != nullptr ? found->score : 0), 2);
      }
      for (const Object& found : sighting.objects) {
        if (first_on(found, scene.objects, true) == nullptr) misfit += found.score * found.score;
      }
      rows.push_back({misfit / std::sqrt(static_cast<double>(scene.objects.size() + 1))});
    }
    return rows;
  }

  [[nodiscard]] Ints confusions(const Tensors& outputs, const Slice& slice) const override {
    Ints pairs;
    for (std::size_t i = 0; const Sighting& sighting : sure_sightings(outputs, slice)) {
      for (const Object& truth : slice.scenes[i++].objects) {
        if (const Object* found = first_on(truth, sighting.objects, false))
          pairs.insert(pairs.end(), {truth.label, found->label});
      }
    }
    return pairs;
  }

 private:
  // As `predict` would report them.
  [[nodiscard]] std::vector<Sighting> sure_sightings(const Tensors& outputs,
                                                     const Slice& slice) const {
    Thresholds sure = thresholds_;
    sure.confidence = std::max(sure.confidence, 0.25);
    return sightings_in(head_, outputs, slice.scenes, sure);
  }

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
