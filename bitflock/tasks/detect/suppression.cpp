#include "bitflock/tasks/detect/suppression.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <cmath>
#include <numeric>

#include "bitflock/data/geometry.h"
#include "bitflock/exec/step.h"
#include "bitflock/tasks/detect/shapes.h"

namespace bitflock {
namespace {

constexpr double kCoreSlack =
    0.02;  // of a tile, by which two tiles' boxes of one object may differ
constexpr double kNearEdge = 0.02;
constexpr double kSamePart = 0.5;  // the IoU of two boxes within what both tiles see

constexpr double kSameObject = 0.7;         // the IoU of two tiles' boxes, for a head without NMS
constexpr std::size_t kMostRotated = 3000;  // candidates, each of which meets all better ones

struct Candidate {
  RotatedBox box;
  std::int64_t row;
  std::int64_t label;
  float score;

  [[nodiscard]] Rect upright() const { return Rect::around(box.x, box.y, box.width, box.height); }
};

// `boxes` is [candidates, 4], or 5 with their angles, and `scores` [candidates, classes].
std::vector<Candidate> candidates_in(const at::Tensor& boxes, const at::Tensor& scores,
                                     const Thresholds& thresholds) {
  std::vector<Candidate> candidates;
  const std::int64_t classes = scores.size(1);
  const std::int64_t values = boxes.size(1);
  for (std::int64_t row = 0; row < boxes.size(0); ++row) {
    const float* own = scores.const_data_ptr<float>() + row * classes;
    const float* box = boxes.const_data_ptr<float>() + row * values;
    if (!std::isfinite(std::reduce(box, box + values))) continue;
    const std::int64_t first =
        thresholds.all_classes_of_box ? 0 : std::max_element(own, own + classes) - own;
    for (std::int64_t label = first; label < (thresholds.all_classes_of_box ? classes : first + 1);
         ++label) {
      if (own[label] > thresholds.confidence)
        candidates.push_back(
            {{box[0], box[1], box[2], box[3], values > 4 ? box[4] : 0}, row, label, own[label]});
    }
  }
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::score);
  return candidates;
}

// Rotated boxes take Fast NMS, as their makers do: one that was suppressed still suppresses others.
std::vector<Candidate> suppressed(std::span<const Candidate> candidates,
                                  const Thresholds& thresholds, bool rotated) {
  std::vector<Candidate> kept;
  for (std::size_t i = 0; i < candidates.size() && std::ssize(kept) < thresholds.most; ++i) {
    if (rotated && i == kMostRotated) break;
    const Candidate& own = candidates[i];
    const auto suppresses = [&](const Candidate& better) {
      if (!thresholds.across_classes && better.label != own.label) return false;
      if (!rotated) return overlap(better.upright(), own.upright()) > thresholds.overlap;
      const double reach = better.box.width + better.box.height + own.box.width + own.box.height;
      return std::abs(better.box.x - own.box.x) + std::abs(better.box.y - own.box.y) < reach &&
             probable_overlap(better.box, own.box) > thresholds.overlap;
    };
    if (std::ranges::none_of(rotated ? candidates.first(i) : std::span<const Candidate>(kept),
                             suppresses))
      kept.push_back(own);
  }
  return kept;
}

// `extras` is the candidate's, and `prototypes` its image's.
Object object_of(const Candidate& candidate, const Head& head, const at::Tensor& extras,
                 const at::Tensor& prototypes, const Scene& scene) {
  using enum Extras::Kind;
  Object object{candidate.upright(), candidate.label, candidate.score};
  if (head.extras.kind == angle) object.box = bounds_of(object.outline = {candidate.box.corners()});
  if (head.extras.kind == keypoints)
    object.keypoints = keypoints_of(head.extras, elements<float>(extras.contiguous().clone()));
  scene.framing.move_to_image(object);
  object.box = object.box.within(scene.framing.in_image);
  if (head.extras.kind == mask && !object.box.empty())
    object.mask = mask_in(extras.matmul(prototypes.flatten(1)).view(prototypes.sizes().slice(1)),
                          head.input, scene, object.box);
  return object;
}

// IoU within a frame, or ProbIoU for rotated boxes.
double overlap_within(const Object& a, const Object& b, const Rect& frame) {
  if (a.outline.empty()) return overlap(a.box.within(frame), b.box.within(frame));
  return probable_overlap(RotatedBox::around(clipped_to(a.outline, frame)),
                          RotatedBox::around(clipped_to(b.outline, frame)));
}

// An object, as far as some tiles show it.
struct Part {
  Object object;
  Rect seen;    // those tiles
  bool is_cut;  // it reaches one of their edges that is not the image's
};

Part part_of(const Object& object, const View& view) {
  const Rect window = Rect::of(view.window);
  const Rect inner = window.grown(-kNearEdge * window.width());
  const Rect image = Rect::of(view.image);
  const Rect& box = object.box;
  return {object, window,
          (box.left < inner.left && window.left > 0) || (box.top < inner.top && window.top > 0) ||
              (box.right > inner.right && window.right < image.right) ||
              (box.bottom > inner.bottom && window.bottom < image.bottom)};
}

// Parts that have been kept, by the squares of the image that they touch.
class KeptParts {
 public:
  KeptParts(double square, const Thresholds& thresholds)
      : square_(square), thresholds_(thresholds) {}

  // No part so far has a lower score.
  void offer(const Part& part) {
    const Rect& box = part.object.box;
    for (const std::vector<std::size_t>* near : squares_of(box)) {
      for (const std::size_t index : *near) {
        Part& kept = parts_[index];
        if (!thresholds_.are_rivals(kept.object, part.object)) continue;
        const Rect both = kept.seen.within(part.seen);
        const bool from_one_tile =
            both.area() == part.seen.area() && both.area() == kept.seen.area();
        if (!from_one_tile && (kept.is_cut || part.is_cut) &&
            overlap_within(kept.object, part.object, both) > kSamePart) {
          if (std::vector<Polygon>& outline = kept.object.outline; !outline.empty())
            outline = {RotatedBox::around({outline[0], part.object.outline[0]}).corners()};
          kept.object.box = kept.object.box.joined(box);
          kept.seen = kept.seen.joined(part.seen);
          enter(index);
          return;
        }
        const bool has_no_limit = thresholds_.overlap >= 1 && !from_one_tile;
        if (overlap_within(kept.object, part.object, kept.object.box.joined(box)) >
            (has_no_limit ? kSameObject : thresholds_.overlap))
          return;
      }
    }
    parts_.push_back(part);
    enter(parts_.size() - 1);
  }

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }

 private:
  std::vector<std::vector<std::size_t>*> squares_of(const Rect& box) {
    const auto number = [&](double at) { return static_cast<std::int64_t>(at / square_); };
    std::vector<std::vector<std::size_t>*> squares;
    for (std::int64_t y = number(box.top); y <= number(box.bottom); ++y) {
      for (std::int64_t x = number(box.left); x <= number(box.right); ++x)
        squares.push_back(&squares_[{y, x}]);
    }
    return squares;
  }

  void enter(std::size_t index) {
    for (std::vector<std::size_t>* square : squares_of(parts_[index].object.box)) {
      if (std::ranges::count(*square, index) == 0) square->push_back(index);
    }
  }

  double square_;
  const Thresholds& thresholds_;
  std::vector<Part> parts_;
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<std::size_t>> squares_;
};

}  // namespace

Thresholds Thresholds::of(const Settings& settings) {
  return {settings.real("detect.confidence"), settings.real("detect.nms"),
          settings.integer("detect.max_boxes"), settings.text("detect.classes_per_box") == "all",
          settings.text("detect.nms_within") == "all"};
}

std::vector<Sighting> sightings_in(const Head& head, const Tensors& outputs,
                                   const std::vector<Scene>& scenes, const Thresholds& thresholds) {
  const at::Tensor rows = head.rows(outputs).cpu();
  const bool rotated = head.extras.kind == Extras::Kind::angle;
  const at::Tensor extras = head.extras_in(rows);
  at::Tensor boxes = head.boxes(rows, head.priors()).contiguous();
  if (rotated) boxes = at::cat({boxes, extras}, 2).contiguous();
  at::Tensor scores = head.probabilities(rows.narrow(2, head.first_class(), head.classes));
  if (head.has_objectness()) scores = scores * head.probabilities(rows.narrow(2, 4, 1));
  std::vector<Sighting> sightings;
  for (std::int64_t image = 0; image < std::ssize(scenes); ++image) {
    const Scene& scene = scenes[image];
    const at::Tensor prototypes = head.extras.kind == Extras::Kind::mask
                                      ? outputs[1][image].cpu().to(at::kFloat).contiguous()
                                      : at::Tensor();
    Objects found;
    for (const Candidate& own :
         suppressed(candidates_in(boxes[image], scores[image].contiguous(), thresholds), thresholds,
                    rotated))
      found.push_back(object_of(own, head, extras[image][own.row], prototypes, scene));
    std::erase_if(found, [](const Object& object) { return object.box.empty(); });
    sightings.push_back({scene.view, std::move(found)});
  }
  return sightings;
}

Objects merge_sightings(const std::vector<Sighting>& sightings, const Thresholds& thresholds) {
  if (sightings.size() == 1) return sightings[0].objects;
  const double side = Rect::of(sightings[0].view.window).width();
  std::vector<Part> parts;
  for (const auto& [view, objects] : sightings) {
    for (const Object& object : objects) {
      if (view.core.grown(kCoreSlack * side).holds_centre_of(object.box))
        parts.push_back(part_of(object, view));
    }
  }
  std::ranges::stable_sort(parts, std::greater{},
                           [](const Part& part) { return part.object.score; });
  // Parts that have grown may meet only then, as the quarters of an object at a corner do.
  for (std::size_t before = 0; before != parts.size();) {
    before = parts.size();
    KeptParts kept(side, thresholds);
    for (const Part& part : parts) kept.offer(part);
    parts = kept.parts();
  }
  Objects objects;
  for (const Part& part : parts) objects.push_back(part.object);
  return objects;
}

void append_sighting(std::vector<double>& numbers, const Sighting& sighting) {
  const auto append = [&](const Rect& box) {
    numbers.insert(numbers.end(), {box.left, box.top, box.right, box.bottom});
  };
  for (const Rect& box :
       {Rect::of(sighting.view.image), Rect::of(sighting.view.window), sighting.view.core})
    append(box);
  numbers.push_back(static_cast<double>(sighting.objects.size()));
  for (const Object& object : sighting.objects) {
    append(object.box);
    numbers.insert(numbers.end(), {static_cast<double>(object.label), object.score,
                                   object.crowd ? 1.0 : 0.0, object.difficult ? 1.0 : 0.0});
    const auto append_all = [&](const auto& items, auto append_one) {
      numbers.push_back(static_cast<double>(items.size()));
      std::ranges::for_each(items, append_one);
    };
    append_all(object.outline, [&](const Polygon& part) {
      append_all(part, [&](Point at) { numbers.insert(numbers.end(), {at.x, at.y}); });
    });
    append_all(object.keypoints, [&](const Keypoint& own) {
      numbers.insert(numbers.end(), {own.place.x, own.place.y, own.score});
    });
    append_all(object.mask, [&](const auto& run) {
      numbers.insert(numbers.end(),
                     {static_cast<double>(run.first), static_cast<double>(run.second)});
    });
  }
}

Sighting take_sighting(std::span<const double>& numbers) {
  const auto next = [&] { return std::exchange(numbers, numbers.subspan(1)).front(); };
  const auto next_rect = [&] { return Rect{next(), next(), next(), next()}; };
  const auto next_box = [&] {
    const Rect box = next_rect();
    return Box{std::llround(box.top), std::llround(box.left), std::llround(box.height()),
               std::llround(box.width())};
  };
  const Box image = next_box();
  Sighting sighting{{{image.height, image.width}, next_box(), next_rect()}};
  sighting.objects.resize(std::llround(next()));
  const auto sized = [&](auto& items) -> auto& {
    items.resize(std::llround(next()));
    return items;
  };
  for (Object& object : sighting.objects) {
    object = {next_rect(), std::llround(next()), next(), next() != 0, next() != 0};
    for (Polygon& part : sized(object.outline)) {
      for (Point& at : sized(part)) at = {next(), next()};
    }
    for (Keypoint& keypoint : sized(object.keypoints)) keypoint = {{next(), next()}, next()};
    for (auto& run : sized(object.mask)) run = {std::llround(next()), std::llround(next())};
  }
  return sighting;
}

}  // namespace bitflock
