// COCO's JSON: lists of images, annotations and categories.

#include <map>
#include <set>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/boxes/json_records.h"

namespace bitflock {
namespace {

struct CocoFile {
  struct Annotation {
    std::string image;
    Object object;  // its label is the category's id
    std::int64_t line;
  };

  std::map<std::string, ImageLabels> images;
  std::vector<Annotation> annotations;
  std::map<std::int64_t, std::string> categories;
  std::set<std::string> supercategories;

  void add(const JsonRecord& record) {
    if (record.list == "images") {
      ImageLabels image{record.file, {record.text("file_name")}};
      if (record.has("height") && record.has("width") && record.integer("height") > 0 &&
          record.integer("width") > 0)
        image.declared = Size{record.integer("height"), record.integer("width")};
      if (!images.emplace(record.text("id"), std::move(image)).second)
        record.refuse(fmt::format("a second image has id {}", record.text("id")));
    } else if (record.list == "annotations") {
      const auto [left, top, width, height] = record.four_numbers("bbox");
      const bool crowd = record.has("iscrowd") &&
                         (record.text("iscrowd") == "1" || record.text("iscrowd") == "true");
      annotations.push_back(
          {record.text("image_id"),
           {{left, top, left + width, top + height}, record.integer("category_id"), 1, crowd},
           record.line});
    } else if (record.list == "categories") {
      categories[record.integer("id")] = record.text(record.has("name") ? "name" : "id");
      if (record.has("supercategory") &&
          record.text("supercategory") != categories[record.integer("id")])
        supercategories.insert(record.text("supercategory"));
    }
  }

  // Roboflow lists the project itself as category 0, above the real ones.
  void drop_project_category() {
    if (categories.contains(0) && supercategories.contains(categories[0]) &&
        std::ranges::none_of(annotations,
                             [](const Annotation& one) { return one.object.label == 0; }))
      categories.erase(0);
  }
};

// Files may number their categories differently, so those are joined by name.
void merge(CocoFile coco, const fs::path& file, LabelSet& set) {
  BoxClasses& classes = set.classes;
  const std::ptrdiff_t known = std::ssize(classes.names);
  std::map<std::int64_t, std::int64_t> labels;
  for (const auto& [id, name] : coco.categories) {
    labels[id] = std::find(classes.names.begin(), classes.names.begin() + known, name) -
                 classes.names.begin();
    if (labels[id] < known) continue;
    labels[id] = std::ssize(classes.names);
    classes.names.push_back(name);
    classes.ids.push_back(id);
  }
  for (auto& [image, object, line] : coco.annotations) {
    if (!coco.images.contains(image))
      refuse_label(file, line, fmt::format("image_id {} is not among the images", image));
    if (!labels.contains(object.label))
      refuse_label(file, line,
                   fmt::format("category_id {} is not among the categories", object.label));
    object.label = labels[object.label];
    coco.images[image].objects.push_back(object);
  }
  for (auto& [id, image] : coco.images) set.images.push_back(std::move(image));
}

}  // namespace

LabelSet read_coco(const Paths& files) {
  // COCO's own download has captions and keypoints of the same images beside its instances.
  const auto has_instances = [](const fs::path& file) {
    return file.filename().string().starts_with("instances");
  };
  const bool instances_only = std::ranges::any_of(files, has_instances);
  LabelSet set{.lists_background = true};
  for (const fs::path& file : files) {
    if (instances_only && !has_instances(file)) continue;
    const UsingFile use("reading", file);
    const std::string text = decode_text(read_file(file, "label file"));
    const auto has = [&](const char* key) { return text.find(key) != std::string::npos; };
    if (!has("\"images\"") || !has("\"annotations\"") || (has("\"caption\"") && !has("\"bbox\"")))
      continue;
    CocoFile coco;
    for_each_record(file, text, std::bind_front(&CocoFile::add, &coco));
    coco.drop_project_category();
    merge(std::move(coco), file, set);
  }
  return set;
}

}  // namespace bitflock
