#include "bitflock/tasks/detect/scoring.h"

#include "bitflock/data/geometry.h"
#include "bitflock/data/runs.h"
#include "bitflock/tasks/detect/average_precision.h"
#include "bitflock/tasks/detect/shapes.h"

namespace bitflock {
namespace {

bool compares_shapes(const Head& head) {
  return head.extras.kind == Extras::Kind::mask || head.extras.kind == Extras::Kind::keypoints;
}

// A truth that lacks its shape gets a score of 0.
Overlaps shape_overlaps(const Head& head, const Sighting& found, Objects& truths) {
  const bool of_masks = head.extras.kind == Extras::Kind::mask;
  for (Object& truth : truths) {
    if (of_masks && truth.mask.empty()) truth.mask = runs_of(truth.outline, found.view.image);
    const bool has_it =
        of_masks ? !truth.mask.empty() || !truth.outline.empty() : has_keypoints(truth);
    truth.score = has_it ? 1 : 0;
  }
  return overlaps_of(found.objects, truths, [&](std::size_t own, std::size_t other) {
    const Object& truth = truths[other];
    if (!of_masks) return keypoint_similarity(found.objects[own], truth, head.extras.sigmas);
    return (truth.score > 0 ? mask_overlap : box_overlap)(found.objects[own], truth);
  });
}

Overlaps rotated_overlaps(const Objects& found, const Objects& truths) {
  std::vector<RotatedBox> boxes;
  for (const Objects* some : {&found, &truths})
    std::ranges::transform(*some, std::back_inserter(boxes), RotatedBox::of);
  return overlaps_of(found, truths, [&](std::size_t own, std::size_t truth) {
    if (truths[truth].crowd) return box_overlap(found[own], truths[truth]);
    return found[own].box.within(truths[truth].box).empty()
               ? 0
               : probable_overlap(boxes[own], boxes[found.size() + truth]);
  });
}

Overlaps take_overlaps(std::span<const double>& numbers, std::size_t found) {
  const auto next = [&] { return std::exchange(numbers, numbers.subspan(1)).front(); };
  Overlaps overlaps(found);
  for (auto& near : overlaps) {
    near.resize(std::llround(next()));
    for (auto& match : near) match = {static_cast<std::size_t>(next()), next()};
  }
  return overlaps;
}

void add_figures(const AveragePrecision& precision, const std::string& prefix, const Names& classes,
                 Metrics& means, Metrics& each) {
  const auto by_class = precision.by_class();
  if (by_class.empty() && !prefix.empty()) return;
  means.insert(means.end(), {{prefix + "ap50", 0}, {prefix + "ap", 0}});
  for (const auto& [label, figures] : by_class) {
    means.end()[-2].second += 100 * figures.at_half / static_cast<double>(by_class.size());
    means.back().second += 100 * figures.mean / static_cast<double>(by_class.size());
    const std::string name = kOfClass + (classes.empty() ? std::to_string(label) : classes[label]);
    each.insert(each.end(), {{fmt::format("{}ap50{}", prefix, name), 100 * figures.at_half},
                             {fmt::format("{}ap{}", prefix, name), 100 * figures.mean}});
  }
}

}  // namespace

void add_to_tally(Tally& tally, const Head& head, Sighting found, Objects truths) {
  const Overlaps overlaps =
      compares_shapes(head) ? shape_overlaps(head, found, truths) : Overlaps{};
  for (Objects* objects : {&found.objects, &truths}) {
    for (Object& object : *objects) {
      if (compares_shapes(head))
        object = {object.box, object.label, object.score, object.crowd, object.difficult};
    }
  }
  append_sighting(tally, found);
  append_sighting(tally, {found.view, std::move(truths)});
  for (const auto& near : overlaps) {
    tally.push_back(static_cast<double>(near.size()));
    for (const auto& [truth, likeness] : near)
      tally.insert(tally.end(), {static_cast<double>(truth), likeness});
  }
}

Metrics detection_metrics(const Tally& total, const Head& head, const Thresholds& thresholds,
                          const Names& classes) {
  constexpr std::int64_t kMostPoses = 20;  // in COCO's rules
  if (total.empty()) return {};
  const bool rotated = head.extras.kind == Extras::Kind::angle;
  const bool of_masks = head.extras.kind == Extras::Kind::mask;
  AveragePrecision boxes({.by_trapezoids = rotated});
  AveragePrecision shapes({.most = of_masks ? INT64_MAX : kMostPoses});
  std::vector<Sighting> views;
  Objects truths;
  for (std::span<const double> rest = total; !rest.empty();) {
    views.push_back(take_sighting(rest));
    std::ranges::move(take_sighting(rest).objects, std::back_inserter(truths));
    if (!views.back().view.is_last()) continue;
    const Objects found = merge_sightings(std::exchange(views, {}), thresholds);
    if (compares_shapes(head)) shapes.add_image(found, truths, take_overlaps(rest, found.size()));
    for (Object& truth : truths) truth.score = 1;
    rotated ? boxes.add_image(found, truths, rotated_overlaps(found, truths))
            : boxes.add_image(found, truths);
    truths.clear();
  }
  Metrics means;
  Metrics each;
  add_figures(shapes, of_masks ? "mask_" : "keypoint_", classes, means, each);
  add_figures(boxes, "", classes, means, each);
  std::ranges::move(each, std::back_inserter(means));
  return means;
}

}  // namespace bitflock
