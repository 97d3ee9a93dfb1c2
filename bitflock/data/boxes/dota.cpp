// A text file for each image, with a line "x1 y1 x2 y2 x3 y3 x4 y4 class difficult" in pixels for
// each object.

#include "bitflock/base/activity.h"
#include "bitflock/data/boxes/class_lists.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/boxes/yolo_rows.h"
#include "bitflock/data/geometry.h"

namespace bitflock {
namespace {

constexpr std::size_t kCornerFields = 8;

bool is_dota_heading(const std::string& line) {
  return line.starts_with("imagesource:") || line.starts_with("gsd:") ||
         line.starts_with("acquisition");
}

std::optional<Polygon> corners_in(const std::vector<std::string>& fields) {
  if (fields.size() != kCornerFields + 1 && fields.size() != kCornerFields + 2) return std::nullopt;
  Polygon corners;
  for (std::size_t i = 0; i < kCornerFields; i += 2) {
    const std::optional<double> x = number_in(fields[i]);
    const std::optional<double> y = number_in(fields[i + 1]);
    if (!x || !y) return std::nullopt;
    corners.push_back({*x, *y});
  }
  return corners;
}

}  // namespace

bool starts_as_dota(const fs::path& file) {
  const std::string row = first_row_of(file);
  const std::vector<std::string> fields = fields_of_row(row);
  return is_dota_heading(row) || (corners_in(fields) && !number_in(fields[kCornerFields]));
}

LabelSet read_dota(const Paths& files, const ClassLists& lists, Shapes shapes) {
  LabelSet set{.classes = {lists.outermost_names()}, .file_for_each = true};
  std::vector<std::string>& names = set.classes.names;
  for (const fs::path& file : files) {
    const UsingFile use("reading", file);
    ImageLabels& image = set.images.emplace_back(file, std::vector{file.filename().string()});
    for (std::int64_t number = 0; const std::string& line : label_lines_of(file)) {
      ++number;
      if (!is_row(line) || is_dota_heading(line)) continue;
      const std::vector<std::string> fields = fields_of_row(line);
      const std::optional<Polygon> corners = corners_in(fields);
      if (!corners)
        refuse_label(file, number, "it is not 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult'");
      const std::string& name = fields[kCornerFields];
      if (as_utf8(name) != name) refuse_label(file, number, "its class is not UTF-8 text");
      const std::int64_t label =
          std::ranges::find(names, plain_name(name), plain_name) - names.begin();
      if (label == std::ssize(names)) names.push_back(name);
      Object& object = image.objects.emplace_back(bounds_of({*corners}), label);
      object.difficult = fields.size() > kCornerFields + 1 && fields.back() != "0";
      if (shapes == Shapes::outlines) object.outline = {*corners};
    }
  }
  return set;
}

}  // namespace bitflock
