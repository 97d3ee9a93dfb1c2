// Operators that pick elements by their values.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>

#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

Tensors place_of_extreme(Call call) {
  const std::int64_t axis = call.node.integer("axis", 0);
  const bool keep = call.node.integer("keepdims", 1) != 0;
  const bool last = call.node.integer("select_last_index", 0) != 0;
  const at::Tensor values = last ? call[0].flip(axis) : call[0];
  const at::Tensor place =
      call.node.op == "ArgMax" ? values.argmax(axis, keep) : values.argmin(axis, keep);
  return {last ? values.size(axis) - 1 - place : place};
}

Tensors top_k(Call call) {
  const std::int64_t axis = call.node.integer("axis", -1);
  // A stable sort, since of equal values the earlier must win.
  const auto [values, places] =
      call[0].sort(std::optional(true), axis, call.node.integer("largest", 1) != 0);
  const auto count = call[1].item<std::int64_t>();
  return {values.narrow(axis, 0, count), places.narrow(axis, 0, count)};
}

using Corners = std::array<float, 4>;  // the two lower ends, then the two upper ones

float overlap(const Corners& a, const Corners& b) {
  const auto area = [](const Corners& box) {
    return std::max(0.0F, box[2] - box[0]) * std::max(0.0F, box[3] - box[1]);
  };
  const float shared = area(
      {std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
  return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

at::Tensor corners_of(Call call) {
  const at::Tensor first = call[0].slice(2, 0, 2);
  const at::Tensor second = call[0].slice(2, 2, 4);
  const at::Tensor corners = call.node.integer("center_point_box", 0) != 0
                                 ? at::cat({first - second / 2, first + second / 2}, 2)
                                 : at::cat({first.minimum(second), first.maximum(second)}, 2);
  return corners.cpu().contiguous();
}

Ints surviving_boxes(Call call, const Corners* boxes, const at::Tensor& scores) {
  const std::int64_t most = call[2].defined() ? call[2].item<std::int64_t>() : 0;
  const float most_overlap = call[3].defined() ? call[3].item<float>() : 0;
  const float least_score = call[4].defined() ? call[4].item<float>() : -INFINITY;
  const at::Tensor order = scores.argsort(true, 0, true);
  Ints kept;
  for (const std::int64_t box :
       to_ints(order.masked_select(scores.gather(0, order) > least_score))) {
    if (std::ssize(kept) >= most) break;
    if (std::ranges::none_of(kept, [&](std::int64_t other) {
          return overlap(boxes[box], boxes[other]) > most_overlap;
        }))
      kept.push_back(box);
  }
  return kept;
}

Tensors non_max_suppression(Call call) {
  TORCH_CHECK(call[0].dim() == 3 && call[0].size(2) == 4 && call[1].dim() == 3 &&
                  call[0].scalar_type() == at::kFloat && call[1].size(0) == call[0].size(0) &&
                  call[1].size(2) == call[0].size(1),
              "its boxes do not fit its scores");
  const at::Tensor corners = corners_of(call);
  const at::Tensor scores = call[1].cpu();
  Ints picked;
  for (std::int64_t image = 0; image < call[1].size(0); ++image) {
    const auto* boxes = static_cast<const Corners*>(corners[image].const_data_ptr());
    for (std::int64_t kind = 0; kind < call[1].size(1); ++kind) {
      for (const std::int64_t box : surviving_boxes(call, boxes, scores[image][kind]))
        picked.insert(picked.end(), {image, kind, box});
    }
  }
  return {int_tensor(picked).reshape({std::ssize(picked) / 3, 3})};
}

}  // namespace

std::vector<Operator> selection_operators() {
  return {
      {"ArgMax", 1, place_of_extreme, kGivesIntegers | kPicks | kInOpset11},
      {"ArgMin", 1, place_of_extreme, kGivesIntegers | kPicks},
      {"Compress", 2, nullptr, kPicks},
      {"NonMaxSuppression", 2, non_max_suppression, kGivesIntegers | kPicks | kRanks | kOnHost},
      {"NonZero", 1, [](Call call) { return Tensors{call[0].nonzero().t()}; },
       kGivesIntegers | kPicks},
      {"TopK", 2, top_k, kPicks | kRanks | kGivesPlacesToo | kTakesNumbers, 2},
      {"Unique", 1, nullptr, kPicks},
  };
}

}  // namespace bitflock
