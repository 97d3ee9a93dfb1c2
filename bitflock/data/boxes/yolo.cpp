// A text file for each image, with a line "class x y width height" for each object.

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/data/boxes/class_lists.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/boxes/yolo_rows.h"

namespace bitflock {
namespace {

class YoloReader {
 public:
  YoloReader(const ClassLists& lists, Shapes shapes) : lists_(lists), shapes_(shapes) {}

  void read(const fs::path& file) {
    const UsingFile use("reading", file);
    if (file.parent_path() != folder_) enter(file.parent_path());
    ImageLabels& image =
        set_.images.emplace_back(file, std::vector{file.filename().string()}, Size{1, 1});
    if (has_image_extension(file.stem().native())) image.names.push_back(file.stem());
    line_ = 0;
    for (const std::string& line : label_lines_of(file)) {
      ++line_;
      try {
        if (is_row(line)) image.objects.push_back(object_in(fields_of_row(line)));
      } catch (const InputError& error) {
        refuse_label(file, line_, error.what());
      }
    }
  }

  LabelSet finished() {
    const LongRows::Kind kind = long_rows_.kind();
    if (kind == LongRows::Kind::either && unexplained_)
      refuse_label(unexplained_->file, unexplained_->line, unexplained_->problem);
    const bool keypoints = kind == LongRows::Kind::keypoints;
    if (const std::optional<Fault>& fault = keypoints ? as_keypoints_ : as_polygons_)
      refuse_label(fault->file, fault->line, fault->problem);
    for (const auto& [image, index, box, values] : leading_boxes_) {
      Object& object = set_.images[image].objects[index];
      if (keypoints) object.box = box;
      if (keypoints && shapes_ == Shapes::keypoints)
        give_keypoints(object, std::span(values).subspan(4), 0);
      if (!keypoints && shapes_ == Shapes::outlines) object.outline = {polygon_in(values)};
    }
    if (keypoints && shapes_ != Shapes::keypoints)
      set_.notes.push_back(fmt::format("{} row(s) of labels have keypoints, which are left out",
                                       leading_boxes_.size()));
    return std::move(set_);
  }

 private:
  struct Fault {
    fs::path file;
    std::int64_t line;
    std::string problem;
  };
  struct LeadingBox {
    std::size_t image;
    std::size_t object;
    Rect box;
    std::vector<double> values;  // of its row, if shapes are read
  };

  // A number means what the nearest list says. The lists' classes are joined by name.
  void enter(const fs::path& folder) {
    folder_ = folder;
    yaml_ = lists_.yaml_of(folder);
    list_ = lists_.of(folder);
    BoxClasses& classes = set_.classes;
    classes.named = classes.named && list_ != nullptr && list_->classes.named;
    if (list_ == nullptr || labels_.contains(list_)) return;
    const std::vector<std::string> known = classes.names;
    std::vector<std::int64_t>& labels = labels_[list_];
    for (const std::string& name : list_->classes.names) {
      const bool in_place = labels.size() < known.size() && known[labels.size()] == name;
      auto found = in_place ? known.begin() + std::ssize(labels) : std::ranges::find(known, name);
      if (found == known.end()) found = other_spelling(known, name);
      labels.push_back(found == known.end() ? std::ssize(classes.names) : found - known.begin());
      if (found == known.end()) classes.names.push_back(name);
    }
  }

  // Not if the list has that as a class of its own.
  [[nodiscard]] std::vector<std::string>::const_iterator other_spelling(
      const std::vector<std::string>& known, const std::string& name) const {
    const auto found = std::ranges::find(known, plain_name(name), plain_name);
    return found != known.end() && std::ranges::count(list_->classes.names, *found) > 0
               ? known.end()
               : found;
  }

  std::int64_t label_in(const std::string& field) {
    const std::int64_t first = list_ == nullptr ? 0 : list_->first;
    const std::int64_t count = list_ == nullptr ? kMostClasses : std::ssize(list_->classes.names);
    const std::int64_t number = whole_number_in(field).value_or(-1);
    if (number < first || number >= first + count)
      throw InputError(
          "class '{}' is no number from {} to {}{}{}", field, first, first + count - 1,
          list_ == nullptr ? "" : fmt::format(", as in '{}'", list_->file.filename().string()),
          number == count && first == 0 ? "; if the labels count from 1, say so in a data.yaml, as "
                                          "in 'names: {1: cat, 2: dog}'"
                                        : "");
    if (list_ != nullptr) return labels_[list_][number - first];
    std::vector<std::string>& names = set_.classes.names;
    if (number >= std::ssize(names))
      set_.classes.highest_origin =
          fmt::format("'{}', line {}", set_.images.back().file.string(), line_);
    while (number >= std::ssize(names)) names.push_back(std::to_string(names.size()));
    return number;
  }

  // An InputError gives only the problem.
  Object object_in(const std::vector<std::string>& fields) {
    if (fields.size() < 5)
      throw InputError("it has {} field(s), but a label is 'class x y width height'",
                       fields.size());
    const std::int64_t label = label_in(fields[0]);
    const bool keypoints = yaml_ != nullptr && !yaml_->keypoint_shape.empty();
    std::vector<double> values;
    for (const std::string& field : std::span(fields).subspan(
             1, keypoints && shapes_ != Shapes::keypoints ? 4 : fields.size() - 1)) {
      const std::optional<double> value = number_in(field);
      if (!value) throw InputError("'{}' is not a finite number", field);
      values.push_back(*value);
    }
    if (keypoints && values.size() > 4) return with_keypoints({leading_box(values), label}, values);
    if (values.size() > 5) return {box_of_long_row(values), label};
    if (values.size() == 5 && (values[4] < 0 || values[4] > 1))
      throw InputError(
          "its sixth field, {}, is no score; give a rotated box by its four corners, and remove a "
          "track's number",
          fields[5]);
    return {leading_box(values), label};
  }

  Object with_keypoints(Object object, std::span<const double> values) {
    const std::vector<std::int64_t>& shape = yaml_->keypoint_shape;
    if (shape.size() != 2 || shape[0] < 1 || (shape[1] != 2 && shape[1] != 3))
      throw InputError("the kpt_shape in '{}' is not a count and then 2 or 3",
                       yaml_->file.string());
    if ((std::ssize(values) - 4) / shape[1] != shape[0])
      throw InputError(
          "it has {} fields, which are not a class, a box and {} keypoints of {} numbers",
          values.size() + 1, shape[0], shape[1]);
    give_keypoints(object, values.subspan(4), shape[1]);
    set_.classes.flipped_keypoints = yaml_->classes.flipped_keypoints;
    return object;
  }

  void give_keypoints(Object& object, std::span<const double> values, std::size_t each) {
    object.keypoints = keypoints_in(values, each);
    set_.classes.keypoints = std::max(set_.classes.keypoints, std::ssize(object.keypoints));
  }

  // Both readings are kept until all rows have told which is right.
  Rect box_of_long_row(std::span<const double> values) {
    const ImageLabels& image = set_.images.back();
    const auto tried = [&](auto box_of, std::optional<Fault>& fault) {
      try {
        return fault ? Rect{} : box_of(values);
      } catch (const InputError& error) {
        fault = Fault{image.file, line_, error.what()};
        return Rect{};
      }
    };
    long_rows_.add(values);
    if (yaml_ == nullptr && !unexplained_)
      unexplained_ =
          Fault{image.file, line_,
                "the rows may be polygons, or boxes with keypoints; add a data.yaml with "
                "the classes' names, and for keypoints with their kpt_shape"};
    leading_boxes_.push_back({set_.images.size() - 1, image.objects.size(),
                              tried(leading_box, as_keypoints_),
                              shapes_ == Shapes::none ? std::vector<double>{}
                                                      : std::vector(values.begin(), values.end())});
    return tried(box_of_polygon, as_polygons_);
  }

  const ClassLists& lists_;
  Shapes shapes_;
  LabelSet set_{.file_for_each = true};
  std::map<const ClassList*, std::vector<std::int64_t>> labels_;  // of each list's classes

  fs::path folder_;
  const ClassList* yaml_ = nullptr;
  const ClassList* list_ = nullptr;
  std::int64_t line_ = 0;

  LongRows long_rows_;
  std::vector<LeadingBox> leading_boxes_;
  std::optional<Fault> as_keypoints_;
  std::optional<Fault> as_polygons_;
  std::optional<Fault> unexplained_;
};

}  // namespace

LabelSet read_yolo(const Paths& files, const ClassLists& lists, Shapes shapes) {
  YoloReader reader(lists, shapes);
  for (const fs::path& file : files) reader.read(file);
  return reader.finished();
}

bool starts_with_box(const fs::path& file) {
  const std::vector<std::string> fields = fields_of_row(first_row_of(file));
  return fields.size() >= 5 && whole_number_in(fields[0]) &&
         std::all_of(fields.begin() + 1, fields.begin() + 5, [](const std::string& field) {
           const double value = number_in(field).value_or(-1);
           return value >= 0 && value <= 1;
         });
}

}  // namespace bitflock
