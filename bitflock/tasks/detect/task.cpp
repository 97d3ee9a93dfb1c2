#include <ATen/ops/stack.h>

#include "bitflock/exec/flow.h"
#include "bitflock/tasks/detect/detect.h"
#include "bitflock/tasks/detect/loss.h"
#include "bitflock/tasks/detect/queries.h"
#include "bitflock/tasks/detect/scoring.h"

namespace bitflock {
namespace {

// The first of the `others` that lies on the object; else null.
const Object* first_on(const Object& object, const Objects& others, bool of_its_class) {
  const auto found = std::ranges::find_if(others, [&](const Object& other) {
    return (!of_its_class || other.label == object.label) && overlap(other.box, object.box) >= 0.5;
  });
  return found == others.end() ? nullptr : &*found;
}

class Detect : public Task {
 public:
  Detect(Head head, Names classes, Thresholds thresholds)
      : head_(std::move(head)),
        priors_(head_.priors()),
        classes_(std::move(classes)),
        thresholds_(thresholds) {}

  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    Names names = network_outputs(graph);
    if (!head_.has_objectness() && head_.layout != Head::Layout::queries)
      std::ranges::copy(undecoded_tensors(graph), std::back_inserter(names));
    return names;
  }

  [[nodiscard]] Names loss_parts() const override {
    Names names = {"box", "class"};
    if (head_.has_distributions && !head_.has_objectness()) names.emplace_back("dfl");
    if (head_.extras.kind != Extras::Kind::none)
      names.emplace_back(std::array{"", "mask", "keypoint", "angle"}.at(
          static_cast<std::size_t>(head_.extras.kind)));
    return names;
  }

  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    const at::Tensor rows = head_.rows(tensors);
    const at::Tensor on_host = head_.has_objectness() ? at::Tensor() : rows.detach().cpu();
    std::vector<Assignment> assignments;
    for (std::int64_t image = 0; const Scene& scene : slice.scenes) {
      std::ranges::copy(head_.has_objectness()
                            ? assign_by_anchors(head_, scene.objects, image)
                            : assign_by_alignment(head_, on_host[image], scene.objects, image),
                        std::back_inserter(assignments));
      ++image;
    }
    Tensors parts = head_.has_objectness()
                        ? anchor_loss(head_, rows, priors_beside(rows), slice.scenes, assignments)
                        : aligned_loss(head_, rows, std::span(tensors).subspan(head_.output_count),
                                       slice.scenes, assignments);
    if (head_.extras.kind != Extras::Kind::none)
      parts.push_back(shape_loss(head_, tensors, assignments));
    return at::stack(parts);
  }

  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    return imitation_loss(head_, tensors, teachers, priors_beside(tensors[0]));
  }

  [[nodiscard]] Tally tally(const Tensors& outputs, const Tensors& /*reference*/,
                            const Slice& slice) const override {
    Tally tally;
    if (!slice.has_objects) return tally;
    for (std::size_t i = 0;
         Sighting& sighting : sightings_in(head_, outputs, slice.scenes, thresholds_))
      add_to_tally(tally, head_, std::move(sighting), slice.scenes[i++].objects);
    return tally;
  }

  void add(Tally& total, std::span<const double> next) const override {
    total.insert(total.end(), next.begin(), next.end());
  }

  [[nodiscard]] Metrics metrics(const Tally& total) const override {
    return detection_metrics(total, head_, thresholds_, classes_);
  }

  [[nodiscard]] Slice labelled_by(const Tensors& outputs, Slice slice) const override {
    // Each input is an image of its own, so any tiles will do.
    slice.scenes.assign(slice.size(),
                        {View::whole(head_.input), {Rect::of(head_.input), Rect::of(head_.input)}});
    slice.has_objects = true;
    for (std::size_t i = 0; Sighting& sighting : sure_sightings(outputs, slice))
      slice.scenes[i++].objects = std::move(sighting.objects);
    for (Scene& scene : slice.scenes) {
      for (Object& object : scene.objects) {
        for (Keypoint& keypoint : object.keypoints) keypoint.score = std::round(keypoint.score);
      }
    }
    return slice;
  }

  [[nodiscard]] std::optional<double> shortfall(const Tally& total) const override {
    const bool has_objects = metrics(total).size() > 2;
    return has_objects ? Task::shortfall(total) : std::nullopt;
  }

  [[nodiscard]] Tensors in_order_of(const Tensors& outputs,
                                    const Tensors& reference) const override {
    return matched_outputs(head_, outputs, reference);
  }

  // Beside boxes in pixels, no error in the scores would show.
  [[nodiscard]] Tensors parts(const Tensors& tensors) const override {
    const at::Tensor rows = head_.rows(tensors);
    at::Tensor scores = head_.probabilities(rows.narrow(2, head_.first_class(), head_.classes));
    if (head_.has_objectness()) scores = scores * head_.probabilities(rows.narrow(2, 4, 1));
    // The order of queries means nothing.
    if (head_.layout == Head::Layout::queries) return {std::get<0>(scores.cpu().sort(1))};
    return {rows.narrow(2, 0, 4), scores};
  }

  [[nodiscard]] std::vector<Stake> stakes(const Tensors& tensors,
                                          const Tensors& exact) const override {
    return {imitation_stake(head_, tensors, exact, priors_beside(tensors[0]))};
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
