// COCO's JSON: lists of images, annotations and categories.

#include <map>
#include <set>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/data/boxes/coco_shapes.h"
#include "bitflock/data/boxes/names.h"

namespace bitflock {
namespace {

struct CocoFile {
  struct Annotation {
    std::string image;
    Object object;  // its label is the category's id
    std::int64_t line;
  };

  struct Category {
    std::string name;
    std::string group;  // its supercategory, if that says anything
  };

  Shapes shapes;
  std::vector<std::int64_t> flipped_keypoints;
  std::map<std::string, ImageLabels> images;
  std::vector<Annotation> annotations;
  std::map<std::int64_t, Category> categories;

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
      read_shapes(record, shapes, annotations.back().object);
    } else if (record.list == "categories") {
      add_category(record);
      if (shapes == Shapes::keypoints && flipped_keypoints.empty())
        flipped_keypoints = flipped_keypoints_of(record);
    }
  }

  void add_category(const JsonRecord& record) {
    const std::string name = record.text(record.has("name") ? "name" : "id");
    std::string group = record.has("supercategory") ? record.text("supercategory") : "";
    if (group == name || group == "none") group.clear();
    const std::int64_t id = record.integer("id");
    if (categories.try_emplace(id, Category{name, group}).first->second.name != name)
      record.refuse(fmt::format("a second category has id {}", id));
  }

  // Roboflow lists the project itself as category 0, above the real ones, and may give it the name
  // of one of those.
  void drop_project_category() {
    if (!categories.contains(0) || std::ranges::any_of(annotations, [](const Annotation& one) {
          return one.object.label == 0;
        }))
      return;
    const std::string project = categories[0].name;
    if (std::ranges::any_of(categories, [&](const auto& other) {
          return other.first != 0 &&
                 (other.second.group == project || other.second.name == project);
        }))
      categories.erase(0);
  }
};

// Files may number their categories differently, so those are joined by name.
class Merger {
 public:
  void merge(CocoFile coco, const fs::path& file) {
    const std::map<std::int64_t, std::int64_t> labels = labels_of(coco, file);
    for (auto& [image, object, line] : coco.annotations) {
      if (!coco.images.contains(image))
        refuse_label(file, line, fmt::format("image_id {} is not among the images", image));
      if (!labels.contains(object.label))
        refuse_label(file, line,
                     fmt::format("category_id {} is not among the categories", object.label));
      object.label = labels.at(object.label);
      set_.classes.keypoints = std::max(set_.classes.keypoints, std::ssize(object.keypoints));
      coco.images[image].objects.push_back(object);
    }
    if (!coco.flipped_keypoints.empty()) set_.classes.flipped_keypoints = coco.flipped_keypoints;
    for (auto& [id, image] : coco.images) set_.images.push_back(std::move(image));
  }

  LabelSet finished() { return std::move(set_); }

 private:
  static std::string split_of(const fs::path& file) {
    return split_among(file.parent_path().filename() / file.filename());
  }

  std::map<std::int64_t, std::int64_t> labels_of(const CocoFile& coco, const fs::path& file) {
    std::map<std::string, std::vector<std::string>> groups;  // by name
    std::map<std::string, std::set<std::string>> spellings;
    for (const auto& [id, category] : coco.categories) {
      groups[category.name].push_back(category.group);
      spellings[plain_name(category.name)].insert(category.name);
    }
    BoxClasses& classes = set_.classes;
    std::map<std::int64_t, std::int64_t> labels;
    for (const auto& [id, category] : coco.categories) {
      // One file may tell the bird from the machine, both called "crane", and "K" from "k".
      const std::string plain = plain_name(category.name);
      const std::string key =
          category.name + (category.group == groups[category.name][0] ? "" : "\n" + category.group);
      if (key == category.name && spellings[plain].size() == 1 && by_plain_name_.contains(plain))
        by_key_.try_emplace(key, by_plain_name_[plain]);
      const auto [entry, is_new] = by_key_.try_emplace(key, std::ssize(classes.names));
      labels[id] = entry->second;
      if (!is_new) continue;
      require_no_renaming(id, category.name, file, spellings);
      by_plain_name_.try_emplace(plain, entry->second);
      by_id_.try_emplace(id, entry->second, file);
      classes.names.push_back(category.name);
      classes.ids.push_back(id);
    }
    return labels;
  }

  // Else one split would teach a class, and another score it under a second name.
  void require_no_renaming(std::int64_t id, const std::string& name, const fs::path& file,
                           const std::map<std::string, std::set<std::string>>& own_names) const {
    const auto earlier = by_id_.find(id);
    if (earlier == by_id_.end()) return;
    const auto& [label, other_file] = earlier->second;
    const std::string& other = set_.classes.names[label];
    if (!own_names.contains(plain_name(other)) && split_of(file) != split_of(other_file))
      throw InputError(
          "category {} is '{}' in '{}', but '{}' in '{}'; give both files the same categories", id,
          other, other_file.string(), name, file.string());
  }

  LabelSet set_{.lists_background = true};
  std::map<std::string, std::int64_t> by_key_;
  std::map<std::string, std::int64_t> by_plain_name_;
  std::map<std::int64_t, std::pair<std::int64_t, fs::path>> by_id_;
};

// COCO's own download has captions and keypoints of the same images beside its instances.
Paths without_other_tasks(Paths files, Shapes shapes) {
  const auto has_people = [](const fs::path& file) {
    return file.filename().native().starts_with("person_keypoints");
  };
  if (shapes == Shapes::keypoints && std::ranges::any_of(files, has_people)) {
    std::erase_if(files, std::not_fn(has_people));
    return files;
  }
  std::set<std::string> splits;
  for (const fs::path& file : files) {
    if (file.filename().native().starts_with("instances")) splits.insert(split_among(file.stem()));
  }
  std::erase_if(files, [&](const fs::path& file) {
    const std::string name = file.stem();
    if (splits.empty() || name.starts_with("instances")) return false;
    const std::string split = split_among(name);
    return split.empty() || splits.contains(split) || name.starts_with("person_keypoints") ||
           name.starts_with("panoptic") || name.starts_with("stuff");
  });
  return files;
}

}  // namespace

LabelSet read_coco(const Paths& files, Shapes shapes) {
  Merger merger;
  for (const fs::path& file : without_other_tasks(files, shapes)) {
    const UsingFile use("reading", file);
    const std::string text = decode_text(read_file(file, "label file"));
    const auto has = [&](const char* key) { return text.find(key) != std::string::npos; };
    if (!has("\"images\"") || !has("\"annotations\"") || (has("\"caption\"") && !has("\"bbox\"")))
      continue;
    CocoFile coco{shapes};
    for_each_record(file, text, std::bind_front(&CocoFile::add, &coco), shapes == Shapes::outlines);
    coco.drop_project_category();
    merger.merge(std::move(coco), file);
  }
  return merger.finished();
}

}  // namespace bitflock
