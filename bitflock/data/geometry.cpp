#include "bitflock/data/geometry.h"

#include <cmath>
#include <numbers>

namespace bitflock {
namespace {

// Sutherland and Hodgman's step: it keeps where `depth` is not negative.
template <class Depth>
Polygon cut_polygon(const Polygon& polygon, Depth depth) {
  Polygon kept;
  for (std::size_t i = 0; i < polygon.size(); ++i) {
    const Point from = polygon[i];
    const Point to = polygon[(i + 1) % polygon.size()];
    if (depth(from) >= 0) kept.push_back(from);
    if (depth(from) * depth(to) >= 0) continue;
    const double share = depth(from) / (depth(from) - depth(to));
    kept.push_back({std::lerp(from.x, to.x, share), std::lerp(from.y, to.y, share)});
  }
  return kept;
}

// By Andrew's monotone chain.
Polygon hull_of(Polygon points) {
  std::ranges::sort(points, {}, [](Point at) { return std::pair(at.x, at.y); });
  Polygon hull;
  for (int half = 0; half < 2 && !points.empty(); ++half, std::ranges::reverse(points)) {
    const std::size_t start = hull.size();
    for (const Point next : points) {
      while (hull.size() >= start + 2) {
        const Point a = hull.end()[-2];
        const Point b = hull.back();
        if ((b.x - a.x) * (next.y - a.y) > (b.y - a.y) * (next.x - a.x)) break;
        hull.pop_back();
      }
      hull.push_back(next);
    }
    hull.pop_back();
  }
  return hull;
}

Point turned_by(Point point, double angle) {
  return {point.x * std::cos(angle) - point.y * std::sin(angle),
          point.x * std::sin(angle) + point.y * std::cos(angle)};
}

}  // namespace

Rect bounds_of(const std::vector<Polygon>& outline) {
  Rect bounds = {HUGE_VAL, HUGE_VAL, -HUGE_VAL, -HUGE_VAL};
  for (const Polygon& part : outline) {
    for (const auto [x, y] : part) bounds = bounds.joined({x, y, x, y});
  }
  return bounds.left > bounds.right ? Rect{} : bounds;
}

std::vector<Polygon> clipped_to(const std::vector<Polygon>& outline, const Rect& frame) {
  std::vector<Polygon> parts;
  for (Polygon part : outline) {
    part = cut_polygon(part, [&](Point at) { return at.x - frame.left; });
    part = cut_polygon(part, [&](Point at) { return frame.right - at.x; });
    part = cut_polygon(part, [&](Point at) { return at.y - frame.top; });
    part = cut_polygon(part, [&](Point at) { return frame.bottom - at.y; });
    if (part.size() > 2) parts.push_back(std::move(part));
  }
  return parts;
}

void clip_to(Object& object, const Rect& frame) {
  const bool has_outline = !object.outline.empty();
  object.outline = clipped_to(object.outline, frame);
  object.box = has_outline ? bounds_of(object.outline) : object.box.within(frame);
  for (auto& [at, score] : object.keypoints) {
    if (at.x < frame.left || at.x > frame.right || at.y < frame.top || at.y > frame.bottom)
      score = 0;
  }
}

// One of its sides lies along an edge of the hull.
RotatedBox RotatedBox::around(const std::vector<Polygon>& outline) {
  Polygon points;
  for (const Polygon& part : outline) points.insert(points.end(), part.begin(), part.end());
  const Polygon hull = hull_of(std::move(points));
  RotatedBox best;
  for (std::size_t i = 0; i < hull.size(); ++i) {
    const Point to = hull[(i + 1) % hull.size()];
    const double angle = std::atan2(to.y - hull[i].y, to.x - hull[i].x);
    Polygon upright = hull;
    for (Point& point : upright) point = turned_by(point, -angle);
    const Rect box = bounds_of({upright});
    if (i > 0 && box.area() >= best.width * best.height) continue;
    const Point centre = turned_by({box.x(), box.y()}, angle);
    best = {centre.x, centre.y, box.width(), box.height(), angle};
  }
  return best;
}

RotatedBox RotatedBox::of(const Object& object) {
  const Rect& box = object.box;
  return object.outline.empty() ? RotatedBox{box.x(), box.y(), box.width(), box.height()}
                                : around(object.outline);
}

Polygon RotatedBox::corners() const {
  Polygon points = {{-1, -1}, {1, -1}, {1, 1}, {-1, 1}};
  for (Point& point : points) {
    point = turned_by({point.x * width / 2, point.y * height / 2}, angle);
    point = {x + point.x, y + point.y};
  }
  return points;
}

Point RotatedBox::offset_of(Point point) const {
  return turned_by({point.x - x, point.y - y}, -angle);
}

RotatedBox RotatedBox::turned_towards(double other) const {
  constexpr double kQuarter = std::numbers::pi / 2;
  const double quarters = std::round((other - angle) / kQuarter);
  const bool swaps = std::fmod(quarters, 2) != 0;
  return {x, y, swaps ? height : width, swaps ? width : height, angle + quarters * kQuarter};
}

double probable_overlap(const RotatedBox& a, const RotatedBox& b) {
  // In a's frame, with the variances of even distributions over the boxes.
  const auto variances = [](const RotatedBox& box) {
    return Point{box.width * box.width / 12, box.height * box.height / 12};
  };
  const Point own = variances(a);
  const Point other = variances(b);
  const Point way = turned_by({1, 0}, b.angle - a.angle);
  const double xx = own.x + other.x * way.x * way.x + other.y * way.y * way.y;
  const double yy = own.y + other.x * way.y * way.y + other.y * way.x * way.x;
  const double xy = (other.x - other.y) * way.x * way.y;
  const double joint = xx * yy - xy * xy;
  const double apart = 4 * std::sqrt(own.x * own.y * other.x * other.y);
  if (std::isnan(apart) || apart <= 0) return 0;
  const auto [dx, dy] = a.offset_of({b.x, b.y});
  const double distance =
      (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / (4 * joint) + std::log(joint / apart) / 2;
  return 1 - std::sqrt(std::max(0.0, 1 - std::exp(-distance)));
}

}  // namespace bitflock
