// A text file for each image, with a line "class x y width height" for each object.

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/boxes/labels.h"

namespace bitflock {
namespace {

constexpr std::int64_t kMostClasses = 100000;

// An InputError gives only the problem.
Object object_in(std::vector<std::string> fields, std::int64_t classes, bool keypoints) {
  // A sixth field is a detection's score.
  if (fields.size() == 6 || (keypoints && fields.size() > 5)) fields.resize(5);
  if (fields.size() < 5 || fields.size() % 2 == 0)
    throw InputError("it has {} field(s), but a label is 'class x y width height'", fields.size());
  const std::optional<std::int64_t> label = whole_number_in(fields[0]);
  if (!label || *label < 0 || *label >= classes)
    throw InputError("class '{}' is no number from 0 to {}", fields[0], classes - 1);
  std::vector<double> values;
  for (const std::string& field : std::span(fields).subspan(1)) {
    const std::optional<double> value = number_in(field);
    if (!value) throw InputError("'{}' is not a finite number", field);
    if (*value < -1 || *value > 2)
      throw InputError("{} is no fraction of the image; divide pixels by its width and height",
                       field);
    values.push_back(*value);
  }
  if (values.size() == 4) return {Rect::around(values[0], values[1], values[2], values[3]), *label};
  Rect box = Rect::around(values[0], values[1], 0, 0);
  for (std::size_t i = 2; i < values.size(); i += 2)
    box = box.joined(Rect::around(values[i], values[i + 1], 0, 0));
  return {box, *label};
}

}  // namespace

LabelSet read_yolo(const Paths& files, const BoxClasses& listed, bool keypoints) {
  LabelSet set{.classes = listed, .file_for_each = true};
  std::vector<std::string>& names = set.classes.names;
  if (names.empty()) set.classes.named = false;
  for (const fs::path& file : files) {
    const UsingFile use("reading", file);
    ImageLabels& image =
        set.images.emplace_back(file, std::vector{file.filename().string()}, Size{1, 1});
    const std::string text = decode_text(read_file(file, "label file"));
    std::int64_t number = 0;
    for (const std::string& line :
         split(text, text.find('\n') == std::string::npos ? "\r" : "\n")) {
      ++number;
      if (line.empty() || line.starts_with('#')) continue;
      std::vector<std::string> fields = split(line, " \t,");
      std::erase(fields, "");
      try {
        image.objects.push_back(
            object_in(fields, listed.names.empty() ? kMostClasses : std::ssize(names), keypoints));
      } catch (const InputError& error) {
        refuse_label(file, number, error.what());
      }
      if (image.objects.back().label >= std::ssize(names))
        set.classes.highest_origin = fmt::format("'{}', line {}", file.string(), number);
      while (image.objects.back().label >= std::ssize(names))
        names.push_back(std::to_string(names.size()));
    }
  }
  return set;
}

}  // namespace bitflock
