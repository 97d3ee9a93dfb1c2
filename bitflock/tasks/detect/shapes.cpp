#include "bitflock/tasks/detect/shapes.h"

#include <cmath>

#include "bitflock/data/runs.h"

namespace bitflock {
namespace {

// The two cells between whose centres a place lies.
struct Between {
  std::int64_t first;
  std::int64_t second;
  float share;

  static Between at(double place, std::int64_t cells) {
    const double own = std::clamp(place - 0.5, 0.0, static_cast<double>(cells - 1));
    const auto cell = static_cast<std::int64_t>(own);
    return {cell, std::min(cell + 1, cells - 1),
            static_cast<float>(own - static_cast<double>(cell))};
  }
  [[nodiscard]] float of(const float* values) const {
    return values[first] + share * (values[second] - values[first]);
  }
};

}  // namespace

Runs mask_in(const at::Tensor& logits, Size input, const Scene& scene, const Rect& box) {
  const Size grid = {logits.size(0), logits.size(1)};
  const Framing to_grid{scene.framing.in_image,
                        Framing{Rect::of(input), Rect::of(grid)}.to_input(scene.framing.in_input)};
  const auto cell_of = [&](std::int64_t x, std::int64_t y) {
    return to_grid.to_input(Rect::of(Box{y, x, 1, 1}));
  };
  const std::int64_t top = std::llround(box.top);
  std::vector<Between> rows;
  for (std::int64_t y = top; y < std::llround(box.bottom); ++y)
    rows.push_back(Between::at(cell_of(0, y).y(), grid.height));
  Runs runs;
  std::vector<float> column(grid.height);
  const auto* values = logits.const_data_ptr<float>();
  for (std::int64_t x = std::llround(box.left); x < std::llround(box.right) && !rows.empty(); ++x) {
    const Between across = Between::at(cell_of(x, 0).x(), grid.width);
    for (std::int64_t y = rows.front().first; y <= rows.back().second; ++y)
      column[y] = across.of(values + y * grid.width);
    std::int64_t at = x * scene.view.image.height + top;
    for (const Between& row : rows) {
      if (row.of(column.data()) > 0) {
        if (runs.empty() || runs.back().second != at) runs.emplace_back(at, at);
        ++runs.back().second;
      }
      ++at;
    }
  }
  return runs;
}

std::vector<Keypoint> keypoints_of(const Extras& extras, std::span<const float> values) {
  std::vector<Keypoint> keypoints;
  for (std::size_t i = 0; i < values.size(); i += extras.for_each_keypoint)
    keypoints.push_back(
        {{values[i], values[i + 1]}, extras.for_each_keypoint == 3 ? values[i + 2] : 1});
  return keypoints;
}

double mask_overlap(const Object& found, const Object& truth) {
  const std::int64_t shared = pixels_in_both(found.mask, truth.mask);
  if (shared == 0) return 0;
  const std::int64_t either =
      pixels_in(found.mask) + (truth.crowd ? 0 : pixels_in(truth.mask) - shared);
  return static_cast<double>(shared) / static_cast<double>(either);
}

double keypoint_area(const Object& truth) {
  constexpr double kUsualShare = 0.53;  // of its box, that a person in COCO covers
  return truth.area > 0 ? truth.area : kUsualShare * truth.box.area();
}

bool has_keypoints(const Object& truth) {
  return std::ranges::any_of(truth.keypoints, [](const Keypoint& own) { return own.score > 0; });
}

// Without any keypoint, distances are taken from a box three times as large as the object's.
double keypoint_similarity(const Object& found, const Object& truth,
                           std::span<const double> sigmas) {
  const bool is_labelled = has_keypoints(truth);
  const Rect around =
      Rect::around(truth.box.x(), truth.box.y(), 3 * truth.box.width(), 3 * truth.box.height());
  double sum = 0;
  double count = 0;
  for (std::size_t i = 0; i < found.keypoints.size(); ++i) {
    if (is_labelled && (i >= truth.keypoints.size() || truth.keypoints[i].score <= 0)) continue;
    const Point own = found.keypoints[i].place;
    const Point other = is_labelled ? truth.keypoints[i].place
                                    : Point{std::clamp(own.x, around.left, around.right),
                                            std::clamp(own.y, around.top, around.bottom)};
    const double apart = std::hypot(own.x - other.x, own.y - other.y) / sigmas[i];
    sum += std::exp(-apart * apart / (8 * keypoint_area(truth)));
    ++count;
  }
  return sum / count;
}

}  // namespace bitflock
