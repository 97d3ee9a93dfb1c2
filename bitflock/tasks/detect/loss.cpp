#include "bitflock/tasks/detect/loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numbers>

#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/detect/anchors.h"

namespace bitflock {
namespace {

constexpr double kLikeEnough = 0.25;
constexpr double kCellsOfAnchorless = 6;  // the size of the objects that suit such a grid
constexpr double kBoxWeight = 4;
constexpr double kTiny = 1e-6;

double fit_of(const Head& head, Anchor anchor, const Rect& box) {
  if (head.has_anchors()) return likeness(anchor, {box.width(), box.height()});
  const double side = std::sqrt(box.area());
  return likeness({anchor.width * kCellsOfAnchorless, anchor.height * kCellsOfAnchorless},
                  {side, side});
}

// The cells along one axis that can reach this place.
std::pair<std::int64_t, std::int64_t> cells_reaching(double place, std::int64_t side,
                                                     std::int64_t cells, double reach) {
  const double at = place * static_cast<double>(cells) / static_cast<double>(side);
  const auto cell = [&](double of) {
    return std::clamp<std::int64_t>(std::llround(std::floor(of)), 0, cells - 1);
  };
  // A sigmoid is slow to get to its ends.
  const double beyond = 0.9 * (reach - 1) / 2;
  return {cell(at - beyond), cell(at + beyond)};
}

double best_fit(const Head& head, const Rect& box) {
  double best = 0;
  for (const Level& level : head.levels) {
    for (const Anchor& anchor : level.anchors) best = std::max(best, fit_of(head, anchor, box));
  }
  return best;
}

// For each candidate, the strongest claim and whose it is.
using Claims = std::map<std::int64_t, std::pair<double, const Object*>>;

// On one anchor's candidates, which start at `first`.
void claim_cells(const Head& head, const Level& level, const Object& object, double fit,
                 std::int64_t first, Claims& claims) {
  const double reach = head.has_anchors() ? level.grid_scale : 3;
  const auto [top, bottom] =
      cells_reaching(object.box.y(), head.input.height, level.grid.height, reach);
  const auto [left, right] =
      cells_reaching(object.box.x(), head.input.width, level.grid.width, reach);
  const Rect in_cells = Framing{Rect::of(head.input), Rect::of(level.grid)}.to_input(object.box);
  for (std::int64_t y = top; y <= bottom; ++y) {
    for (std::int64_t x = left; x <= right; ++x) {
      const double distance = std::hypot(static_cast<double>(x) + 0.5 - in_cells.x(),
                                         static_cast<double>(y) + 0.5 - in_cells.y());
      auto& claim = claims[first + y * level.grid.width + x];
      if (const double strength = fit / (1 + distance); strength > claim.first)
        claim = {strength, &object};
    }
  }
}

// 0 for the candidates whose cell lies in a crowd, else 1. Undefined if there is no crowd.
at::Tensor outside_crowds(const Head& head, const std::vector<Scene>& scenes,
                          std::int64_t candidates) {
  at::Tensor weights;
  for (std::int64_t image = 0; image < std::ssize(scenes); ++image) {
    for (const Object& object : scenes[image].objects) {
      if (!object.crowd) continue;
      if (!weights.defined()) weights = at::ones({std::ssize(scenes), candidates});
      std::int64_t first = 0;
      for (const Level& level : head.levels) {
        const Rect cells = Framing{Rect::of(head.input), Rect::of(level.grid)}.to_input(object.box);
        const std::int64_t count = std::ssize(level.anchors) * level.cells();
        weights[image]
            .narrow(0, first, count)
            .view({-1, level.grid.height, level.grid.width})
            .slice(1, std::llround(cells.top), std::llround(cells.bottom))
            .slice(2, std::llround(cells.left), std::llround(cells.right))
            .zero_();
        first += count;
      }
    }
  }
  return weights;
}

}  // namespace

std::vector<Assignment> assign(const Head& head, const Objects& objects) {
  Claims claims;
  for (const Object& object : objects) {
    if (object.crowd) continue;
    const double best = best_fit(head, object.box);
    std::int64_t first = 0;
    for (const Level& level : head.levels) {
      for (const Anchor& anchor : level.anchors) {
        if (const double fit = fit_of(head, anchor, object.box); fit >= std::min(best, kLikeEnough))
          claim_cells(head, level, object, fit / best, first, claims);
        first += level.cells();
      }
    }
  }
  std::vector<Assignment> assignments;
  for (const auto& [candidate, claim] : claims) {
    if (claim.second != nullptr) assignments.push_back({candidate, claim.second});
  }
  return assignments;
}

std::pair<at::Tensor, at::Tensor> complete_iou(const at::Tensor& boxes, const at::Tensor& truths) {
  const at::Tensor size = boxes.narrow(1, 2, 2).clamp_min(kTiny);
  const at::Tensor true_size = truths.narrow(1, 2, 2);
  const at::Tensor apart = (boxes.narrow(1, 0, 2) - truths.narrow(1, 0, 2)).abs();
  const at::Tensor mean_size = (size + true_size) / 2;
  const auto area = [](const at::Tensor& sides) { return sides.select(1, 0) * sides.select(1, 1); };
  const auto slope = [](const at::Tensor& sides) {
    return (sides.select(1, 0) / sides.select(1, 1)).atan();
  };
  const at::Tensor shared =
      area(at::minimum(mean_size - apart, at::minimum(size, true_size)).clamp_min(0));
  const at::Tensor iou = shared / (area(size) + area(true_size) - shared);
  const at::Tensor hull = at::maximum(mean_size + apart, at::maximum(size, true_size));
  const at::Tensor skew = ((slope(size) - slope(true_size)) * (2 / std::numbers::pi)).square();
  const at::Tensor skew_weight = (skew / (1 - iou + skew + kTiny)).detach();
  return {iou - apart.square().sum(1) / hull.square().sum(1) - skew_weight * skew, iou.detach()};
}

at::Tensor detection_loss(const Head& head, const at::Tensor& rows, const at::Tensor& priors,
                          const std::vector<Scene>& scenes) {
  const auto there = [&](const at::Tensor& tensor) { return to_device(tensor, rows.device()); };
  at::Tensor counted = outside_crowds(head, scenes, rows.size(1));
  Ints places;
  Ints candidates;
  Ints labels;
  std::vector<double> truths;
  for (std::int64_t image = 0; image < std::ssize(scenes); ++image) {
    for (const auto& [candidate, object] : assign(head, scenes[image].objects)) {
      places.push_back(image * rows.size(1) + candidate);
      candidates.push_back(candidate);
      labels.push_back(object->label);
      truths.insert(truths.end(),
                    {object->box.x(), object->box.y(), object->box.width(), object->box.height()});
      if (counted.defined()) counted.data_ptr<float>()[places.back()] = 1;
    }
  }

  // A cross-entropy is softplus(logit) - target * logit, so only the assigned need their targets.
  at::Tensor as_background =
      at::softplus(head.logits(rows.narrow(2, 4, head.has_objectness() ? 1 : head.classes)));
  if (counted.defined()) as_background = as_background * there(counted).unsqueeze(2);
  if (places.empty()) return as_background.sum();

  const at::Tensor assigned = rows.flatten(0, 1).index_select(0, there(int_tensor(places)));
  const auto [complete, iou] = complete_iou(
      head.boxes(assigned,
                 priors.defined() ? priors.index_select(0, there(int_tensor(candidates))) : priors),
      there(at::tensor(truths, at::kDouble).to(at::kFloat).view({-1, 4})));
  const at::Tensor is_label = there(at::zeros({std::ssize(labels), head.classes})
                                        .scatter_(1, int_tensor(labels).unsqueeze(1), 1));
  const at::Tensor classes = head.logits(assigned.narrow(1, head.first_class(), head.classes));
  const at::Tensor of_label = (classes * is_label).sum(1);
  const at::Tensor loss = as_background.sum() + kBoxWeight * (1 - complete).sum();
  if (!head.has_objectness()) return loss - (iou * of_label).sum();
  return loss - (iou * head.logits(assigned.select(1, 4))).sum() + at::softplus(classes).sum() -
         of_label.sum();
}

namespace {

constexpr double kBoxErrorWeight = 25;  // a tenth of a box's size counts as half a logit

at::Tensor scores_of(const Head& head, const at::Tensor& rows) {
  return rows.narrow(2, 4, head.values() - 4);
}

// How much each of a teacher's candidates counts.
struct Interest {
  at::Tensor in_scores;
  at::Tensor in_box;
  at::Tensor boxes;
  at::Tensor sizes;  // that errors of the boxes are measured in

  Interest(const Head& head, const at::Tensor& teacher, const at::Tensor& priors)
      : in_scores(head.probabilities(scores_of(head, teacher))),
        in_box(head.has_objectness() ? in_scores.narrow(2, 0, 1) : in_scores.amax(2, true)),
        boxes(head.boxes(teacher, priors)),
        sizes(boxes.narrow(2, 2, 2).abs().repeat({1, 1, 2}) + 1) {
    constexpr double kBackground = 0.001;  // of a candidate in which the teacher sees nothing
    if (head.has_objectness())
      in_scores = at::cat({in_box, in_box * in_scores.narrow(2, 1, head.classes)}, 2);
    in_scores = in_scores + kBackground / static_cast<double>(in_scores.size(2));
  }
};

}  // namespace

at::Tensor imitation_loss(const Head& head, const at::Tensor& rows, const at::Tensor& teacher,
                          const at::Tensor& priors) {
  const Interest interest(head, teacher, priors);
  // Bounded, since an exponential size can be far off.
  const at::Tensor box_errors =
      ((head.boxes(rows, priors) - interest.boxes) / interest.sizes).square().log1p();
  const at::Tensor score_errors =
      (head.logits(scores_of(head, rows)) - head.logits(scores_of(head, teacher))).square();
  const at::Tensor errors = (score_errors * interest.in_scores).sum({1, 2}) +
                            kBoxErrorWeight * (box_errors * interest.in_box).sum({1, 2});
  return (errors / (interest.in_scores.sum({1, 2}) + 1)).sum();
}

Stake imitation_stake(const Head& head, const at::Tensor& rows, const at::Tensor& teacher,
                      const at::Tensor& priors) {
  constexpr double kAllowedError = 0.3;  // of a logit; that costs YOLOs up to half a point of AP
  const Interest interest(head, teacher, priors);
  const at::Tensor total = interest.in_scores.sum({1, 2}, true) + 1;
  // A sure score's logit is far off after the smallest change, which alters no ranking.
  const at::Tensor doubt = 1 - head.probabilities(scores_of(head, teacher)).pow(16);
  const at::Tensor scores =
      head.logits(scores_of(head, rows)) * (interest.in_scores * doubt / total).sqrt();
  const at::Tensor boxes = head.boxes(rows, priors) / interest.sizes *
                           (kBoxErrorWeight * interest.in_box / total).sqrt();
  return {at::cat({boxes, scores}, 2),
          kAllowedError * kAllowedError * static_cast<double>(rows.size(0))};
}

}  // namespace bitflock
