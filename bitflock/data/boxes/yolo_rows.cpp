#include "bitflock/data/boxes/yolo_rows.h"

#include <cmath>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr double kSlack = 0.02;  // of the image

std::vector<std::string> pieces_of(const std::string& line, std::string_view separators) {
  std::vector<std::string> pieces = split(line, separators);
  std::erase(pieces, "");
  return pieces;
}

void require_fractions(std::span<const double> values) {
  for (const double value : values) {
    if (value < -1 || value > 2)
      throw InputError("{} is no fraction of the image; divide pixels by its width and height",
                       value);
  }
}

bool holds(const Rect& box, double x, double y) {
  return box.grown(kSlack).holds_centre_of({x, y, x, y});
}

// Points of `stride` numbers each. Those at 0, 0 are not labelled.
bool are_in(const Rect& box, std::span<const double> points, std::size_t stride) {
  if (points.size() % stride != 0) return false;
  for (std::size_t i = 0; i < points.size(); i += stride) {
    if ((points[i] != 0 || points[i + 1] != 0) && !holds(box, points[i], points[i + 1]))
      return false;
  }
  return true;
}

bool has_visibilities(std::span<const double> points) {
  bool has = points.size() % 3 == 0;
  for (std::size_t i = 2; i < points.size(); i += 3)
    has = has && (points[i] == 0 || points[i] == 1 || points[i] == 2);
  return has;
}

// As a rotated box is, in fractions of an image that need not be square.
bool is_parallelogram(std::span<const double> values) {
  const auto closes = [&](std::size_t axis) {
    return std::abs(values[axis] + values[axis + 4] - values[axis + 2] - values[axis + 6]) < 0.005;
  };
  return values.size() == 8 && closes(0) && closes(1);
}

}  // namespace

std::vector<std::string> label_lines_of(const fs::path& file) {
  const std::string text = decode_text(read_file(file, "label file"));
  return split(text, text.find('\n') == std::string::npos ? "\r" : "\n");
}

bool is_row(const std::string& line) { return !line.empty() && !line.starts_with('#'); }

std::string first_row_of(const fs::path& file) {
  constexpr std::uint64_t kEnoughBytes = 1024;
  const std::string start = decode_text(read_file_part(
      file, "label file", 0, std::min(kEnoughBytes, size_of_file(file, "label file"))));
  const std::vector<std::string> lines = split(start, "\r\n");
  const auto row = std::ranges::find_if(lines, is_row);
  return row == lines.end() ? "" : *row;
}

std::vector<std::string> fields_of_row(std::string line) {
  std::vector<std::string> spaced = pieces_of(line, " \t;");
  const auto has_no_outer_comma = [](const std::string& field) {
    return !field.ends_with(',') && std::ranges::count(field, ',') < 2;
  };
  if (line.find(',') == std::string::npos) return spaced;
  if (spaced.size() >= 5 && line.find('.') == std::string::npos &&
      std::ranges::all_of(spaced, has_no_outer_comma))
    std::ranges::replace(line, ',', '.');
  return pieces_of(line, " \t;,");
}

Rect leading_box(std::span<const double> values) {
  require_fractions(values.first(4));
  return Rect::around(values[0], values[1], values[2], values[3]);
}

Rect box_of_polygon(std::span<const double> values) {
  if (values.size() % 2 != 0 || std::ranges::count(values, 2.0) > 0)
    throw InputError(
        "its {} fields are no box and no polygon; if keypoints follow the box, give their "
        "kpt_shape in a data.yaml",
        values.size() + 1);
  require_fractions(values);
  Rect box = Rect::around(values[0], values[1], 0, 0);
  for (std::size_t i = 2; i < values.size(); i += 2)
    box = box.joined(Rect::around(values[i], values[i + 1], 0, 0));
  return box;
}

Polygon polygon_in(std::span<const double> values) {
  Polygon polygon;
  for (std::size_t i = 0; i + 1 < values.size(); i += 2)
    polygon.push_back({values[i], values[i + 1]});
  return polygon;
}

std::vector<Keypoint> keypoints_in(std::span<const double> values, std::size_t each) {
  if (each == 0) each = has_visibilities(values) ? 3 : 2;
  std::vector<Keypoint> keypoints;
  for (std::size_t i = 0; i + each <= values.size(); i += each) {
    const bool is_given =
        each == 3 ? values[i + 2] > 0
                  : std::min(values[i], values[i + 1]) >= 0 && values[i] + values[i + 1] > 0;
    if (is_given) require_fractions(values.subspan(i, 2));
    keypoints.push_back({{values[i], values[i + 1]}, is_given ? 1.0 : 0.0});
  }
  return keypoints;
}

void LongRows::add(std::span<const double> values) {
  lengths_differ_ = lengths_differ_ || (rows_ > 0 && values.size() != length_);
  length_ = values.size();
  ++rows_;
  const Rect box = Rect::around(values[0], values[1], values[2], values[3]);
  const std::span<const double> points = values.subspan(4);
  const Rect image = {0, 0, 1, 1};
  const bool in_box = holds(image, box.left, box.top) && holds(image, box.right, box.bottom) &&
                      (are_in(box, points, 2) || are_in(box, points, 3));
  with_visibility_ += has_visibilities(points) ? 1 : 0;
  parallelograms_ += is_parallelogram(values) ? 1 : 0;
  with_points_in_box_ += in_box ? 1 : 0;
  with_size_apart_ += in_box && !holds(box, values[2], values[3]) ? 1 : 0;
}

// A polygon's second corner lies as near to its first as its others do. A box's size has nothing
// to do with its place.
LongRows::Kind LongRows::kind() const {
  constexpr std::int64_t kEnough = 3;
  if (rows_ == 0) return Kind::polygons;
  if (with_visibility_ == rows_ && !lengths_differ_) return Kind::keypoints;
  if (lengths_differ_ || 2 * parallelograms_ > rows_ || 4 * with_points_in_box_ < 3 * rows_)
    return Kind::polygons;
  return with_size_apart_ >= kEnough && 4 * with_size_apart_ >= rows_ ? Kind::keypoints
                                                                      : Kind::either;
}

}  // namespace bitflock
