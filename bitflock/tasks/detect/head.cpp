#include "bitflock/tasks/detect/head.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

namespace bitflock {
namespace {

// Pairs of x and y: a centre is origin + offset * reach, and a size is a multiple of the anchor's.
enum Prior : std::uint8_t { kOrigin = 0, kReach = 2, kAnchor = 4, kPriorValues = 6 };

at::Tensor query_rows(const Head& head, const Tensors& outputs) {
  using enum Head::QueryOutputs::Scores;
  at::Tensor scores = outputs[head.queries.scores].to(at::kFloat);
  if (head.queries.kind == sigmoid_logits) scores = scores.sigmoid();
  if (head.queries.kind == softmax_logits) scores = scores.softmax(2).slice(2, 0, -1);
  return at::cat({outputs[head.queries.boxes].to(at::kFloat), scores}, 2);
}

}  // namespace

at::Tensor Head::rows(const Tensors& outputs) const {
  if (!has_output_for_each_level()) {
    at::Tensor own =
        layout == Layout::queries ? query_rows(*this, outputs) : outputs[0].to(at::kFloat);
    if (layout == Layout::columns) own = own.transpose(1, 2);
    // YOLOv6 has a column of ones in place of an objectness.
    if (family == Family::yolov6) own = at::cat({own.slice(2, 0, 4), own.slice(2, 5)}, 2);
    if (!in_fractions && !as_corners) return own;
    const auto pair = [&](std::int64_t first) {
      const at::Tensor values = own.narrow(2, first, 2);
      return in_fractions ? at::cat({values.narrow(2, 0, 1) * input.width,
                                     values.narrow(2, 1, 1) * input.height},
                                    2)
                          : values;
    };
    const at::Tensor first = pair(0);
    const at::Tensor second = pair(2);
    return at::cat({as_corners ? (first + second) / 2 : first, as_corners ? second - first : second,
                    own.slice(2, 4)},
                   2);
  }
  Tensors parts;
  for (const Level& level : levels) {
    at::Tensor part = outputs[level.output].to(at::kFloat);
    if (layout == Layout::channels_first)
      part = part.unflatten(1, {-1, values()}).permute({0, 1, 3, 4, 2});
    if (layout == Layout::channels_last)
      part = part.unflatten(3, {-1, values()}).permute({0, 3, 1, 2, 4});
    parts.push_back(part.flatten(1, 3));
  }
  return at::cat(parts, 1);
}

at::Tensor Head::priors() const {
  if (decoded) return {};
  std::vector<double> table;
  for (const Level& level : levels) {
    const double across = static_cast<double>(input.width) / static_cast<double>(level.grid.width);
    const double down = static_cast<double>(input.height) / static_cast<double>(level.grid.height);
    const double reach = has_anchors() ? level.grid_scale : 1;
    for (const Anchor& anchor : level.anchors) {
      for (std::int64_t y = 0; y < level.grid.height; ++y) {
        for (std::int64_t x = 0; x < level.grid.width; ++x) {
          table.insert(table.end(), {(static_cast<double>(x) - (reach - 1) / 2) * across,
                                     (static_cast<double>(y) - (reach - 1) / 2) * down,
                                     reach * across, reach * down, anchor.width, anchor.height});
        }
      }
    }
  }
  return at::tensor(table, at::kDouble).to(at::kFloat).view({-1, kPriorValues});
}

at::Tensor Head::boxes(const at::Tensor& rows, const at::Tensor& priors) const {
  constexpr double kLargestExponent = 10;
  if (decoded) return rows.narrow(-1, 0, 4);
  const at::Tensor offset = rows.narrow(-1, 0, 2);
  const at::Tensor size = rows.narrow(-1, 2, 2);
  const at::Tensor multiple = family == Family::yolov5 ? (size.sigmoid() * 2).square()
                                                       : size.clamp_max(kLargestExponent).exp();
  return at::cat({priors.narrow(-1, kOrigin, 2) +
                      (has_anchors() ? offset.sigmoid() : offset) * priors.narrow(-1, kReach, 2),
                  multiple * priors.narrow(-1, kAnchor, 2)},
                 -1);
}

at::Tensor Head::logits(const at::Tensor& scores) const {
  // Added, not clamped to, so that a score near 0 or 1 keeps its gradient.
  constexpr double kTiny = 1e-7;
  if (has_output_for_each_level()) return scores;
  const at::Tensor bounded = scores.clamp(0, 1);
  return (bounded + kTiny).log() - (1 - bounded + kTiny).log();
}

at::Tensor Head::probabilities(const at::Tensor& scores) const {
  return has_output_for_each_level() ? scores.sigmoid() : scores;
}

}  // namespace bitflock
