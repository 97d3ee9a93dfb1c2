// The losses of masks (Bolya and others, YOLACT, 2019), keypoints (Maji and others, YOLO-Pose,
// 2022) and angles.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "bitflock/data/geometry.h"
#include "bitflock/data/runs.h"
#include "bitflock/device/gpu.h"
#include "bitflock/tasks/detect/loss.h"
#include "bitflock/tasks/detect/shapes.h"

namespace bitflock {
namespace {

constexpr double kMaskGain = 7.5;
constexpr double kKeypointGain = 12;

// How much of each cell the object covers.
at::Tensor coverage_of(const Object& object, Size input, Size grid) {
  const at::Tensor shares = at::zeros({grid.height * grid.width});
  const auto unit = static_cast<float>(Rect::of(grid).area() / Rect::of(input).area());
  auto* cells = shares.data_ptr<float>();
  for (const auto& [begin, end] : runs_of(object.outline, input)) {
    for (std::int64_t at = begin; at < end; ++at)
      cells[at % input.height * grid.height / input.height * grid.width +
            at / input.height * grid.width / input.width] += unit;
  }
  return shares.clamp_max(1);
}

// Summed over one image's assignments.
at::Tensor mask_errors(const Head& head, const at::Tensor& weights, const at::Tensor& prototypes,
                       std::span<const Assignment> assignments) {
  const Size grid = {prototypes.size(1), prototypes.size(2)};
  std::map<const Object*, at::Tensor> known;
  Tensors truths;
  std::vector<double> boxes;
  for (const Assignment& own : assignments) {
    const Rect& box = own.object->box;
    at::Tensor& truth = known[own.object];
    if (!truth.defined()) truth = coverage_of(*own.object, head.input, grid);
    truths.push_back(truth);
    boxes.insert(boxes.end(), {box.x(), box.y(), box.width(), box.height()});
  }
  const at::Tensor logits = weights.matmul(prototypes.flatten(1));
  return ((at::softplus(logits) - logits * to_device(at::stack(truths), logits.device())) *
          box_shares(table_beside(logits, boxes, 4), head.input, grid))
      .sum();
}

at::Tensor mask_loss(const Head& head, const at::Tensor& extras, const at::Tensor& prototypes,
                     std::span<const Assignment> assignments) {
  const Tensors images = prototypes.unbind(0);
  at::Tensor loss = at::zeros({}, extras.options());
  for (std::int64_t first = 0, count = 0; first < std::ssize(assignments); first += count) {
    const std::int64_t image = assignments[first].image;
    count = std::ranges::count(assignments, image, &Assignment::image);
    loss = loss + mask_errors(head, extras.narrow(0, first, count), images[image],
                              assignments.subspan(first, count));
  }
  return kMaskGain * loss;
}

// Near an object's keypoint it is 1 - OKS. Its tail is longer, so that a new head finds its way.
at::Tensor keypoint_loss(const Head& head, const at::Tensor& extras,
                         std::span<const Assignment> assignments) {
  const std::int64_t count = head.extras.keypoints();
  std::vector<double> numbers;
  for (const Assignment& own : assignments) {
    std::vector<Keypoint> keypoints = own.object->keypoints;
    keypoints.resize(count);
    for (std::size_t i = 0; const auto& [at, score] : keypoints) {
      const double sigma = head.extras.sigmas[i++];
      numbers.insert(numbers.end(), {score * at.x, score * at.y, score,
                                     8 * sigma * sigma * own.object->box.area()});
    }
  }
  const at::Tensor truths = table_beside(extras, numbers, 4).view({-1, count, 4});
  const at::Tensor points = extras.unflatten(1, {count, -1});
  const at::Tensor given = truths.select(2, 2);
  const at::Tensor apart =
      (points.narrow(2, 0, 2) - truths.narrow(2, 0, 2)).square().sum(2) / truths.select(2, 3);
  at::Tensor loss =
      kKeypointGain * ((given * apart / (1 + apart)).sum(1) / given.sum(1).clamp_min(1)).sum();
  if (points.size(2) == 2) return loss;
  const at::Tensor logits = head.logits(points.select(2, 2));
  return loss + (at::softplus(logits) - logits * given).mean(1).sum();
}

// ProbIoU cannot see how a square is turned.
at::Tensor angle_loss(const at::Tensor& angles, std::span<const Assignment> assignments) {
  std::vector<double> numbers;
  for (const Assignment& own : assignments) {
    const RotatedBox box = RotatedBox::of(*own.object);
    const double squareness =
        std::min(box.width, box.height) / std::max({box.width, box.height, 1.0});
    numbers.insert(numbers.end(), {box.angle, own.weight * squareness});
  }
  const at::Tensor truths = table_beside(angles, numbers, 2);
  return ((2 * (angles.select(1, 0) - truths.select(1, 0))).sin().square() * truths.select(1, 1))
      .sum();
}

}  // namespace

at::Tensor box_shares(const at::Tensor& boxes, Size input, Size grid) {
  const auto along = [&](std::int64_t axis, std::int64_t side, std::int64_t cells) {
    const double step = static_cast<double>(side) / static_cast<double>(cells);
    const at::Tensor centres = (at::arange(cells, boxes.options()) + 0.5) * step;
    const at::Tensor inside =
        ((boxes.narrow(-1, axis + 2, 1) / 2 - (centres - boxes.narrow(-1, axis, 1)).abs()) / step +
         0.5)
            .clamp(0, 1);
    return inside / inside.sum(-1, true).clamp_min(1);
  };
  return (along(1, input.height, grid.height).unsqueeze(-1) *
          along(0, input.width, grid.width).unsqueeze(-2))
      .flatten(-2);
}

at::Tensor shape_loss(const Head& head, const Tensors& outputs,
                      const std::vector<Assignment>& assignments) {
  using enum Extras::Kind;
  const at::Tensor rows = head.rows(outputs);
  std::vector<Assignment> known = assignments;
  std::erase_if(known, [&](const Assignment& own) {
    return head.extras.kind == keypoints ? !has_keypoints(*own.object)
                                         : own.object->outline.empty();
  });
  if (known.empty()) return at::zeros({}, rows.options());
  const at::Tensor extras = assigned_rows(head.extras_in(rows), known);
  const double factor = static_cast<double>(rows.size(0)) / static_cast<double>(known.size());
  if (head.extras.kind == mask) return factor * mask_loss(head, extras, outputs[1], known);
  return factor * (head.extras.kind == angle ? angle_loss(extras, known)
                                             : keypoint_loss(head, extras, known));
}

}  // namespace bitflock
