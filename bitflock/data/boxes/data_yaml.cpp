#include "bitflock/data/boxes/outline.h"

#include "bitflock/data/bounded_yaml.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

class YamlReader {
 public:
  explicit YamlReader(const fs::path& file)
      : file_(plain_path(file)),
        root_(load_bounded_yaml(indented_by_spaces(read_text(file, "description of the data")))) {
    if (!root_.IsMap())
      refuse_label(file_, 1, "it should have entries such as 'names:' and 'train:'");
  }

  [[nodiscard]] ClassList classes() const {
    ClassList list = names();
    BoxClasses& classes = list.classes;
    const YAML::Node count = root_["nc"];
    if (!count) return list;
    const auto declared = count.as<std::int64_t>();
    classes.named = !classes.names.empty();
    if (!classes.named && declared > kMostClasses)
      refuse(count, fmt::format("nc is {}, over the limit of {}", declared, kMostClasses));
    if (classes.named ? declared != std::ssize(classes.names) : declared < 1)
      refuse(count,
             fmt::format("nc is {}, but there are {} names", declared, classes.names.size()));
    while (std::ssize(classes.names) < declared)
      classes.names.push_back(std::to_string(classes.names.size()));
    return list;
  }

  SplitImages splits(BoxFolder& folder, Outline& outline) const {
    const std::vector<Entry> all = entries();
    SplitImages splits;
    std::map<std::string, std::string> missing;
    for (const Entry& entry : all) {
      const std::vector<std::size_t> images = is_mistaken(entry, all)
                                                  ? std::vector<std::size_t>{}
                                                  : images_at(entry.place, folder, outline);
      if (images.empty())
        missing.try_emplace(entry.split,
                            fmt::format("'{}' names '{}' for {}, but there are no such images",
                                        file_.string(), entry.name, entry.split));
      for (const std::size_t image : images) splits[entry.split].push_back(image);
    }
    // Roboflow names a test split that it need not have, and `eval` needs no training images.
    for (const auto& [split, why] : missing) {
      if (split == "val" || (split == "train" && splits.contains(split)))
        outline.error = why + "; correct that path, or remove it";
    }
    outline.missing.merge(missing);
    return splits;
  }

 private:
  struct Entry {
    std::string split;
    std::string name;  // as it is written
    fs::path place;    // empty if it is not found
    bool is_shortened = false;
  };

  [[noreturn]] void refuse(const YAML::Node& node, std::string_view problem) const {
    refuse_label(file_, node.Mark().line + 1, problem);
  }

  [[nodiscard]] ClassList names() const {
    const YAML::Node node = root_["names"];
    const auto numbers = [&](const char* key) {
      const YAML::Node own = root_[key];
      return own && !own.IsNull() ? own.as<std::vector<std::int64_t>>()
                                  : std::vector<std::int64_t>{};
    };
    ClassList list{.file = file_, .keypoint_shape = numbers("kpt_shape")};
    list.classes.flipped_keypoints = numbers("flip_idx");
    std::vector<std::string>& names = list.classes.names;
    if (node && node.IsSequence()) names = node.as<std::vector<std::string>>();
    if (node && node.IsScalar()) names = read_class_names(file_.parent_path() / node.Scalar());
    if (!node || !node.IsMap()) return list;
    for (const auto& [number, name] : node.as<std::map<std::int64_t, std::string>>()) {
      if (names.empty() && number == 1) list.first = 1;
      if (number != list.first + std::ssize(names))
        refuse(node, fmt::format("class {} has no name", list.first + std::ssize(names)));
      names.push_back(name);
    }
    return list;
  }

  [[nodiscard]] std::vector<Entry> entries() const {
    std::vector<Entry> all;
    for (const auto& entry : root_) {
      const std::string key = entry.first.Scalar();
      const std::string split(key == "eval" ? "val" : split_named(key));
      if (split.empty() || entry.second.IsNull()) continue;
      for (std::string name : entry.second.IsSequence()
                                  ? entry.second.as<std::vector<std::string>>()
                                  : std::vector{entry.second.as<std::string>()}) {
        std::ranges::replace(name, '\\', '/');
        if (!name.empty()) all.push_back(locate(split, name));
      }
    }
    return all;
  }

  // Such files travel with their data, and keep the paths of where they were written. So a copy
  // beside the file comes first, with as much of the path as is found there.
  [[nodiscard]] Entry locate(const std::string& split, const std::string& name) const {
    const fs::path here = file_.parent_path();
    const YAML::Node base = root_["path"];
    const fs::path written = fs::path(base && base.IsScalar() ? base.Scalar() : "") / name;
    std::error_code unreadable;
    if (fs::path(name).is_relative() && !name.starts_with("..") &&
        fs::exists(here / name, unreadable))
      return {split, name, plain_path(here / name)};
    if (fs::exists(here / written, unreadable)) return {split, name, plain_path(here / written)};
    for (auto part = written.begin(); part != written.end(); ++part) {
      fs::path rest;
      for (auto later = part; later != written.end(); ++later) rest /= *later;
      // What is left of '../valid/images' must still be the valid images.
      const bool loses_split =
          split_among(name) == split && split_among(here.filename() / rest) != split;
      if (!rest.empty() && rest.is_relative() && !loses_split &&
          fs::exists(here / rest, unreadable))
        return {split, name, plain_path(here / rest), true};
    }
    return {split, name};
  }

  // Shortening has made it take in what another entry names apart from it.
  static bool is_mistaken(const Entry& entry, const std::vector<Entry>& all) {
    return entry.is_shortened && std::ranges::any_of(all, [&](const Entry& other) {
             return !other.place.empty() && lies_in(other.place, entry.place) &&
                    !lies_in(plain_path(other.name), plain_path(entry.name));
           });
  }

  static std::vector<std::size_t> images_at(const fs::path& path, BoxFolder& folder,
                                            Outline& outline) {
    if (path.empty()) return {};
    if (!fs::is_directory(path) && !has_image_extension(path.native()))
      return read_image_list(path, folder, outline);
    folder.add(labels_beside(path));
    return folder.add(path);
  }

  fs::path file_;
  const YAML::Node root_;
};

template <class Read>
auto read_yaml(const fs::path& yaml, Read read) {
  try {
    return read(YamlReader(yaml));
  } catch (const YAML::Exception& error) {
    refuse_label(yaml, error.mark.line + 1, error.msg);
  }
}

}  // namespace

bool describes_data(const fs::path& yaml) {
  const std::string text = "\n" + decode_text(read_file(yaml, "description of the data"));
  return std::ranges::any_of(
             std::array{"\nnames", "\n\"names\"", "\nnc:"},
             [&](const char* key) { return text.find(key) != std::string::npos; }) &&
         text.find("\nbackbone") == std::string::npos;
}

ClassList classes_in_yaml(const fs::path& yaml) {
  return read_yaml(yaml, [](const YamlReader& reader) { return reader.classes(); });
}

SplitImages splits_in_yaml(const fs::path& yaml, BoxFolder& folder, Outline& outline) {
  return read_yaml(yaml, [&](const YamlReader& reader) { return reader.splits(folder, outline); });
}

}  // namespace bitflock
