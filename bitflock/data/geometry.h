#pragma once

// Polygons and rotated boxes.

#include "bitflock/data/objects.h"

namespace bitflock {

/// Empty if there are no points.
Rect bounds_of(const std::vector<Polygon>& outline);
/// What lies within the frame, without the parts that are gone.
std::vector<Polygon> clipped_to(const std::vector<Polygon>& outline, const Rect& frame);
/// Its box then goes around what is left, and keypoints outside are no longer given.
void clip_to(Object& object, const Rect& frame);

/// The width runs at `angle` to the x axis, in radians and towards the y axis.
struct RotatedBox {
  double x = 0;
  double y = 0;
  double width = 0;
  double height = 0;
  double angle = 0;

  /// The one of least area.
  static RotatedBox around(const std::vector<Polygon>& outline);
  /// That around its outline, or else its box.
  static RotatedBox of(const Object& object);

  [[nodiscard]] Polygon corners() const;
  /// From its centre, along its width and its height.
  [[nodiscard]] Point offset_of(Point point) const;
  /// The same box, spelled with the angle that is nearest to this one.
  [[nodiscard]] RotatedBox turned_towards(double other) const;
};

/// ProbIoU (Llerena and others, 2021): 1 minus the Hellinger distance of two normal distributions
/// with the boxes' means and covariances.
double probable_overlap(const RotatedBox& a, const RotatedBox& b);

}  // namespace bitflock
