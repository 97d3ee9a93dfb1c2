// The loss of heads without an objectness: task-aligned assignment (Feng and others, TOOD, 2021),
// distribution focal loss (Li and others, 2020), and one-to-one heads (Wang and others, YOLOv10).

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "bitflock/data/geometry.h"
#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/detect/loss.h"

namespace bitflock {
namespace {

constexpr std::size_t kCandidatesOfObject = 10;
constexpr double kAlignedBoxGain = 7.5;
constexpr double kAlignedScoreGain = 0.5;
constexpr double kDistributionGain = 1.5;

struct Cell {
  Point centre;
  double stride;
};

double stride_of(const Level& level) { return level.anchors.front().width; }

Cell cell_of(const Head& head, std::int64_t candidate) {
  const Level* level = head.levels.data();
  for (; candidate >= level->cells(); ++level) candidate -= level->cells();
  const auto [y, x] = std::div(candidate, level->grid.width);
  const double stride = stride_of(*level);
  return {{(static_cast<double>(x) + 0.5) * stride, (static_cast<double>(y) + 0.5) * stride},
          stride};
}

RotatedBox true_box(const Head& head, const Object& object) {
  return head.extras.kind == Extras::Kind::angle ? RotatedBox::of(object)
                                                 : RotatedBox::of({object.box});
}

struct Bid {
  std::int64_t candidate;
  const Object* object;
  double overlap;
  double alignment;
};

// The best of the candidates whose cell's centre lies in the object.
std::vector<Bid> bids_for(const Head& head, const at::TensorAccessor<float, 2>& rows,
                          const Object& object) {
  const bool rotated = head.extras.kind == Extras::Kind::angle;
  const RotatedBox truth = true_box(head, object);
  // One that is thinner than a cell might hold no centre.
  RotatedBox reach = truth;
  const double finest = stride_of(head.levels.front());
  for (double* side : {&reach.width, &reach.height}) *side = *side < finest ? 2 * finest : *side;
  const Rect bounds = bounds_of({reach.corners()});
  std::vector<Bid> bids;
  const auto offer = [&](std::int64_t candidate) {
    const Point offset = reach.offset_of(cell_of(head, candidate).centre);
    if (2 * std::abs(offset.x) >= reach.width || 2 * std::abs(offset.y) >= reach.height) return;
    const auto row = rows[candidate];
    const double shared =
        rotated ? probable_overlap({row[0], row[1], row[2], row[3], row[head.values()]}, truth)
                : overlap(Rect::around(row[0], row[1], row[2], row[3]), object.box);
    const double alignment = std::sqrt(row[4 + object.label] + 1e-12) * std::pow(shared + 1e-6, 6);
    if (std::isfinite(alignment)) bids.push_back({candidate, &object, shared, alignment});
  };
  std::int64_t first = 0;
  for (const Level& level : head.levels) {
    const auto cell = [&](double place, std::int64_t cells) {
      return std::clamp<std::int64_t>(std::llround(place / stride_of(level)), 0, cells);
    };
    for (std::int64_t y = cell(bounds.top, level.grid.height);
         y < cell(bounds.bottom, level.grid.height); ++y) {
      for (std::int64_t x = cell(bounds.left, level.grid.width);
           x < cell(bounds.right, level.grid.width); ++x)
        offer(first + y * level.grid.width + x);
    }
    first += level.cells();
  }
  std::ranges::stable_sort(bids, std::greater{}, &Bid::alignment);
  bids.resize(std::min(bids.size(), kCandidatesOfObject));
  return bids;
}

// As `probable_overlap`, for rows of x, y, width, height and angle.
at::Tensor probable_overlaps(const at::Tensor& boxes, const at::Tensor& truths) {
  constexpr double kSlight = 1e-6;
  const Tensors a = truths.unbind(1);
  const Tensors b = boxes.unbind(1);
  const auto variance = [](const at::Tensor& side) { return side.square() / 12 + kSlight; };
  const at::Tensor cosine = (b[4] - a[4]).cos();
  const at::Tensor sine = (b[4] - a[4]).sin();
  const Tensors own = {variance(b[2]), variance(b[3])};
  const at::Tensor xx = variance(a[2]) + own[0] * cosine.square() + own[1] * sine.square();
  const at::Tensor yy = variance(a[3]) + own[0] * sine.square() + own[1] * cosine.square();
  const at::Tensor xy = (own[0] - own[1]) * cosine * sine;
  const at::Tensor joint = (xx * yy - xy.square()).clamp_min(kSlight * kSlight);
  const at::Tensor dx = (b[0] - a[0]) * a[4].cos() + (b[1] - a[1]) * a[4].sin();
  const at::Tensor dy = (b[1] - a[1]) * a[4].cos() - (b[0] - a[0]) * a[4].sin();
  const at::Tensor distance =
      (yy * dx.square() - 2 * xy * dx * dy + xx * dy.square()) / (4 * joint) +
      (joint / (4 * (variance(a[2]) * variance(a[3]) * own[0] * own[1]).sqrt())).log() / 2;
  return 1 - (1 - (-distance.clamp_min(kSlight)).exp() + kSlight).sqrt();
}

// [images, candidates, 4 * bins], or undefined if these are not such distributions.
at::Tensor distributions_in(std::span<const at::Tensor> undecoded, std::int64_t candidates) {
  Tensors parts;
  for (const at::Tensor& tensor : undecoded) {
    if (tensor.dim() == 4 && tensor.size(2) == 4) parts.push_back(tensor.permute({0, 3, 2, 1}));
  }
  if (parts.empty()) return {};
  const at::Tensor all = parts.size() == 1 ? parts[0] : at::cat(parts, 1);
  return all.size(1) == candidates ? all.flatten(2) : at::Tensor();
}

// The cross-entropy with the two bins around each distance, for each candidate.
at::Tensor distribution_errors(const at::Tensor& shares, const at::Tensor& distances) {
  const std::int64_t bins = shares.size(2);
  const at::Tensor apart =
      distances.clamp(0, bins - 1).unsqueeze(2) - at::arange(bins, distances.options());
  return -((1 - apart.abs()).clamp_min(0) * (shares + 1e-20).log()).sum(2).mean(1);
}

}  // namespace

at::Tensor assigned_rows(const at::Tensor& rows, const std::vector<Assignment>& assignments) {
  Ints places;
  for (const Assignment& own : assignments)
    places.push_back(own.image * rows.size(1) + own.candidate);
  return rows.flatten(0, 1).index_select(0, to_device(int_tensor(places), rows.device()));
}

at::Tensor table_beside(const at::Tensor& other, const std::vector<double>& numbers,
                        std::int64_t width) {
  return to_device(at::tensor(numbers, at::kDouble).to(at::kFloat).view({-1, width}),
                   other.device());
}

std::vector<Assignment> assign_by_alignment(const Head& head, const at::Tensor& rows,
                                            const Objects& objects, std::int64_t image) {
  std::map<std::int64_t, Bid> won;
  for (const Object& object : objects) {
    if (object.crowd) continue;
    for (const Bid& bid : bids_for(head, rows.accessor<float, 2>(), object)) {
      Bid& best = won.try_emplace(bid.candidate, bid).first->second;
      if (bid.overlap > best.overlap) best = bid;
    }
  }
  // An object's best candidate is to score its best overlap, and the others less.
  std::vector<Bid> tops(objects.size());
  for (const auto& [candidate, bid] : won) {
    Bid& top = tops[bid.object - objects.data()];
    const double most = std::max(top.overlap, bid.overlap);
    if (bid.alignment > top.alignment) top = bid;
    top.overlap = head.one_to_one ? top.overlap : most;
  }
  std::vector<Assignment> assignments;
  for (const auto& [candidate, bid] : won) {
    const Bid& top = tops[bid.object - objects.data()];
    if (!head.one_to_one || candidate == top.candidate)
      assignments.push_back(
          {image, candidate, bid.object, top.overlap * bid.alignment / top.alignment});
  }
  return assignments;
}

Tensors aligned_loss(const Head& head, const at::Tensor& rows,
                     std::span<const at::Tensor> undecoded, const std::vector<Scene>& scenes,
                     const std::vector<Assignment>& assignments) {
  const bool rotated = head.extras.kind == Extras::Kind::angle;
  const bool has_logits =
      !undecoded.empty() && undecoded[0].sizes() == Ints{rows.size(0), head.classes, rows.size(1)};
  const at::Tensor logits =
      has_logits ? undecoded[0].mT() : head.logits(rows.narrow(2, 4, head.classes));
  // A cross-entropy is softplus(logit) - target * logit, so only the assigned need their targets.
  at::Tensor as_background = at::softplus(logits);
  if (const at::Tensor counted = outside_crowds(head, scenes, rows.size(1)); counted.defined()) {
    for (const Assignment& own : assignments) counted[own.image][own.candidate] = 1;
    as_background = as_background * to_device(counted, rows.device()).unsqueeze(2);
  }
  double total = 0;
  for (const Assignment& own : assignments) total += own.weight;
  const double factor = static_cast<double>(scenes.size()) / std::max(total, 1.0);
  Tensors parts(head.has_distributions ? 3 : 2, at::zeros({}, rows.options()));
  parts[1] = kAlignedScoreGain * factor * as_background.sum();
  if (assignments.empty()) return parts;

  at::Tensor boxes = assigned_rows(rows.narrow(2, 0, 4), assignments);
  if (rotated) boxes = at::cat({boxes, assigned_rows(head.extras_in(rows), assignments)}, 1);
  const at::Tensor angles = rotated ? boxes.detach().select(1, 4).cpu() : at::Tensor();
  std::vector<double> numbers;  // the weight, the box, and its sides' distances from the cell
  std::vector<double> scores(assignments.size() * head.classes);
  for (std::int64_t i = 0; const auto& [image, candidate, object, weight] : assignments) {
    RotatedBox box = true_box(head, *object);
    if (rotated) box = box.turned_towards(angles[i].item<double>());
    const auto [centre, stride] = cell_of(head, candidate);
    const auto [x, y] = box.offset_of(centre);
    numbers.insert(numbers.end(), {weight * factor, box.x, box.y, box.width, box.height, box.angle,
                                   (box.width / 2 + x) / stride, (box.height / 2 + y) / stride,
                                   (box.width / 2 - x) / stride, (box.height / 2 - y) / stride});
    scores[i++ * head.classes + object->label] = weight * factor;
  }
  const at::Tensor table = table_beside(rows, numbers, 10);
  const at::Tensor weights = table.select(1, 0);
  const at::Tensor overlaps = rotated ? probable_overlaps(boxes, table.narrow(1, 1, 5))
                                      : complete_iou(boxes, table.narrow(1, 1, 4)).first;
  parts[0] = kAlignedBoxGain * (weights * (1 - overlaps)).sum();
  parts[1] =
      parts[1] -
      kAlignedScoreGain *
          (assigned_rows(logits, assignments) * table_beside(rows, scores, head.classes)).sum();
  if (const at::Tensor shares = distributions_in(undecoded, rows.size(1)); shares.defined()) {
    const at::Tensor own = assigned_rows(shares, assignments).unflatten(1, {4, -1});
    parts[2] =
        kDistributionGain * (weights * distribution_errors(own, table.narrow(1, 6, 4))).sum();
  }
  return parts;
}

}  // namespace bitflock
