#pragma once

// Objects in images, labelled or detected.

#include "bitflock/data/image.h"

namespace bitflock {

/// In pixels, from the image's top left corner.
struct Rect {
  double left = 0;
  double top = 0;
  double right = 0;
  double bottom = 0;

  static Rect around(double x, double y, double width, double height) {
    return {x - width / 2, y - height / 2, x + width / 2, y + height / 2};
  }
  static Rect of(const Box& box) {
    return {static_cast<double>(box.left), static_cast<double>(box.top),
            static_cast<double>(box.left + box.width), static_cast<double>(box.top + box.height)};
  }
  static Rect of(Size size) { return of(size.whole()); }

  [[nodiscard]] double x() const { return (left + right) / 2; }
  [[nodiscard]] double y() const { return (top + bottom) / 2; }
  [[nodiscard]] double width() const { return right - left; }
  [[nodiscard]] double height() const { return bottom - top; }
  // NOLINTNEXTLINE(readability-simplify-boolean-expr): a box with a NaN is empty too
  [[nodiscard]] bool empty() const { return !(right > left && bottom > top); }
  [[nodiscard]] double area() const { return empty() ? 0 : width() * height(); }
  [[nodiscard]] bool holds_centre_of(const Rect& other) const {
    return other.x() >= left && other.x() < right && other.y() >= top && other.y() < bottom;
  }
  [[nodiscard]] Rect within(const Rect& other) const {
    return {std::max(left, other.left), std::max(top, other.top), std::min(right, other.right),
            std::min(bottom, other.bottom)};
  }
  [[nodiscard]] Rect joined(const Rect& other) const {
    return {std::min(left, other.left), std::min(top, other.top), std::max(right, other.right),
            std::max(bottom, other.bottom)};
  }
  [[nodiscard]] Rect grown(double margin) const {
    return {left - margin, top - margin, right + margin, bottom + margin};
  }
};

/// Intersection over union.
inline double overlap(const Rect& a, const Rect& b) {
  const double shared = a.within(b).area();
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

struct Point {
  double x = 0;
  double y = 0;
};
using Polygon = std::vector<Point>;

struct Keypoint {
  Point place;
  double score = 0;  // of a label: 0 if it is not given
};

/// The pixels of a mask, numbered down the image's columns as in COCO: ranges without their ends,
/// in order and apart.
using Runs = std::vector<std::pair<std::int64_t, std::int64_t>>;

/// What is read of objects beside their boxes.
enum class Shapes : std::uint8_t { none, outlines, keypoints };

struct Object {
  Rect box;
  std::int64_t label = 0;
  double score = 1;
  bool crowd = false;            // a region of many objects, in which detections count neither way
  bool difficult = false;        // as Pascal VOC marks it: neither finding nor missing it counts
  std::vector<Polygon> outline;  // its parts, or the corners of a rotated box
  std::vector<Keypoint> keypoints;
  Runs mask;        // of a detection
  double area = 0;  // in pixels, if the labels state it

  /// Its outline and keypoints, but not its box.
  template <class Move>
  void move_points(Move move) {
    for (Polygon& part : outline) std::ranges::transform(part, part.begin(), move);
    for (Keypoint& keypoint : keypoints) keypoint.place = move(keypoint.place);
  }
  /// All of it, by a motion that takes upright boxes to upright boxes.
  template <class Move>
  void move_upright(Move move) {
    const Rect moved = move(box);
    if (area > 0 && !box.empty()) area *= moved.area() / box.area();
    box = moved;
    move_points([&](Point at) {
      const Rect spot = move(Rect{at.x, at.y, at.x, at.y});
      return Point{spot.left, spot.top};
    });
  }
};
using Objects = std::vector<Object>;

/// Where a part of an image lies in a model's input.
struct Framing {
  Rect in_image;
  Rect in_input;

  [[nodiscard]] Rect to_input(const Rect& box) const { return mapped(box, in_image, in_input); }
  [[nodiscard]] Rect to_image(const Rect& box) const { return mapped(box, in_input, in_image); }
  void move_to_input(Object& object) const {
    object.move_upright([&](const Rect& box) { return to_input(box); });
  }
  void move_to_image(Object& object) const {
    object.move_upright([&](const Rect& box) { return to_image(box); });
  }

 private:
  static Rect mapped(const Rect& box, const Rect& from, const Rect& to) {
    const auto x = [&](double at) {
      return to.left + (at - from.left) * to.width() / from.width();
    };
    const auto y = [&](double at) {
      return to.top + (at - from.top) * to.height() / from.height();
    };
    return {x(box.left), y(box.top), x(box.right), y(box.bottom)};
  }
};

}  // namespace bitflock
