#pragma once

// The rows of YOLO's text files. More than a box's numbers are a polygon, or a box with keypoints.

#include <array>

#include "bitflock/data/boxes/labels.h"

namespace bitflock {

std::vector<std::string> label_lines_of(const fs::path& file);
/// Neither empty nor a comment.
bool is_row(const std::string& line);
/// As much of it as lies at the file's start.
std::string first_row_of(const fs::path& file);

/// Parted by spaces, tabs, commas or semicolons. Decimal commas become points.
std::vector<std::string> fields_of_row(std::string line);

/// The box that starts a row's numbers, and that around them all. An InputError gives only the
/// problem.
Rect leading_box(std::span<const double> values);
Rect box_of_polygon(std::span<const double> values);

Polygon polygon_in(std::span<const double> values);
/// Of two or three numbers each. With 0, it tells by the numbers.
std::vector<Keypoint> keypoints_in(std::span<const double> values, std::size_t each);

/// What a dataset's long rows are, by all of them together.
class LongRows {
 public:
  enum class Kind : std::uint8_t { polygons, keypoints, either };

  void add(std::span<const double> values);
  [[nodiscard]] Kind kind() const;

 private:
  std::int64_t rows_ = 0;
  std::size_t length_ = 0;
  bool lengths_differ_ = false;
  // How many rows are so:
  std::int64_t with_visibility_ = 0;
  std::int64_t parallelograms_ = 0;
  std::int64_t with_points_in_box_ = 0;
  std::int64_t with_size_apart_ = 0;  // and the box's size, taken for a point, lies outside it
};

}  // namespace bitflock
