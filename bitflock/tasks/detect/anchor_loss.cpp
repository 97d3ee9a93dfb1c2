// YOLOv3's loss, for heads with an objectness.

#include "bitflock/tasks/detect/loss.h"

#include <ATen/TensorOperators.h>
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

}  // namespace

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

std::vector<Assignment> assign_by_anchors(const Head& head, const Objects& objects,
                                          std::int64_t image) {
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
    if (claim.second != nullptr) assignments.push_back({image, candidate, claim.second});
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

Tensors anchor_loss(const Head& head, const at::Tensor& rows, const at::Tensor& priors,
                    const std::vector<Scene>& scenes, const std::vector<Assignment>& assignments) {
  const auto there = [&](const at::Tensor& tensor) { return to_device(tensor, rows.device()); };
  at::Tensor counted = outside_crowds(head, scenes, rows.size(1));
  Ints places;
  Ints candidates;
  Ints labels;
  std::vector<double> truths;
  for (const auto& [image, candidate, object, weight] : assignments) {
    places.push_back(image * rows.size(1) + candidate);
    candidates.push_back(candidate);
    labels.push_back(object->label);
    truths.insert(truths.end(),
                  {object->box.x(), object->box.y(), object->box.width(), object->box.height()});
    if (counted.defined()) counted.data_ptr<float>()[places.back()] = 1;
  }

  // A cross-entropy is softplus(logit) - target * logit, so only the assigned need their targets.
  at::Tensor as_background = at::softplus(head.logits(rows.narrow(2, 4, 1)));
  if (counted.defined()) as_background = as_background * there(counted).unsqueeze(2);
  if (places.empty()) return {at::zeros({}, rows.options()), as_background.sum()};

  const at::Tensor assigned = rows.flatten(0, 1).index_select(0, there(int_tensor(places)));
  const auto [complete, iou] = complete_iou(
      head.boxes(assigned,
                 priors.defined() ? priors.index_select(0, there(int_tensor(candidates))) : priors),
      there(at::tensor(truths, at::kDouble).to(at::kFloat).view({-1, 4})));
  const at::Tensor is_label = there(at::zeros({std::ssize(labels), head.classes})
                                        .scatter_(1, int_tensor(labels).unsqueeze(1), 1));
  const at::Tensor classes = head.logits(assigned.narrow(1, head.first_class(), head.classes));
  const at::Tensor of_label = (classes * is_label).sum(1);
  return {kBoxWeight * (1 - complete).sum(), as_background.sum() -
                                                 (iou * head.logits(assigned.select(1, 4))).sum() +
                                                 at::softplus(classes).sum() - of_label.sum()};
}

}  // namespace bitflock
