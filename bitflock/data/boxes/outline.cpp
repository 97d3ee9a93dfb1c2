#include "bitflock/data/boxes/outline.h"

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/bounded_yaml.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

using Images = std::vector<std::size_t>;

constexpr std::int64_t kMostClasses = 100000;

std::string text_of(const fs::path& file) { return read_text(file, "description of the data"); }

// The least deep first.
Paths by_depth(Paths files) {
  std::ranges::stable_sort(
      files, {}, [](const fs::path& file) { return std::distance(file.begin(), file.end()); });
  return files;
}

// A split's own folder may be given, with the dataset's files above it.
Paths folders_above(const BoxFolder& folder) {
  Paths above;
  const auto is_part = [](const fs::path& path) {
    const std::string name = lower_case(path.filename().string());
    return name.ends_with("images") || name.starts_with("train") || name.starts_with("val") ||
           name.starts_with("test");
  };
  for (fs::path path = folder.root(); above.size() < 2 && is_part(path);)
    above.push_back(path = path.parent_path());
  return above;
}

bool describes_data(const fs::path& file) {
  const std::string text = "\n" + text_of(file);
  return std::ranges::any_of(
             std::array{"\nnames", "\n\"names\"", "\nnc:"},
             [&](const char* key) { return text.find(key) != std::string::npos; }) &&
         text.find("\nbackbone") == std::string::npos;
}

fs::path find_yaml(const BoxFolder& folder) {
  Paths files = folder.files(".yaml");
  std::ranges::copy(folder.files(".yml"), std::back_inserter(files));
  std::ranges::stable_partition(files, [](const fs::path& file) { return file.stem() == "data"; });
  files = by_depth(std::move(files));
  for (const fs::path& above : folders_above(folder)) {
    if (fs::exists(above / "data.yaml")) files.push_back(above / "data.yaml");
  }
  const auto found = std::ranges::find_if(files, describes_data);
  return found == files.end() ? fs::path() : *found;
}

std::vector<std::string> find_names(const BoxFolder& folder) {
  Paths files = folder.files(".names");
  for (const fs::path& file : folder.files(".txt")) {
    if (file.filename() == "classes.txt") files.push_back(file);
  }
  files = by_depth(std::move(files));
  for (const fs::path& above : folders_above(folder)) {
    if (fs::exists(above / "classes.txt")) files.push_back(above / "classes.txt");
  }
  return files.empty() ? std::vector<std::string>{} : read_class_names(files.front());
}

// Lines are paths, or the bare names of Pascal VOC.
Images read_list(const fs::path& file, BoxFolder& folder, std::vector<std::string>& notes) {
  Images images;
  std::int64_t missing = 0;
  for (const std::string& line : split(text_of(file), "\r\n")) {
    if (line.empty()) continue;
    Images found = has_image_extension(line) ? folder.add(file.parent_path() / line) : Images{};
    if (!found.empty() &&
        folder.images()[found[0]].lexically_relative(folder.root()).native().starts_with("..")) {
      fs::path label = folder.images()[found[0]];
      folder.add(label.replace_extension(".txt"));
      folder.add(labels_beside(label.parent_path()) / label.filename());
    }
    for (const std::string& name : {line, split(line, " \t").front()}) {
      if (!found.empty()) break;
      if (const auto match = folder.find(name, file)) found = {match->image};
    }
    missing += found.empty() ? 1 : 0;
    images.insert(images.end(), found.begin(), found.end());
  }
  if (missing > 0 && !images.empty())
    notes.push_back(
        fmt::format("{} image(s) that '{}' lists are not there", missing, file.string()));
  return images;
}

void read_lists(BoxFolder& folder, Outline& outline) {
  Paths files = by_depth(folder.files(".txt"));
  std::ranges::stable_partition(
      files, [](const fs::path& file) { return file.parent_path().filename() == "Main"; });
  Images both;
  for (const fs::path& file : files) {
    const std::string name = lower_case(file.stem().string());
    const std::string split(split_named(name));
    if ((split.empty() && name != "trainval") || outline.splits.contains(split) ||
        (split.empty() && !both.empty()))
      continue;
    if (folder.find(file.filename(), file)) continue;  // an image's labels
    Images images = read_list(file, folder, outline.notes);
    if (!images.empty()) (split.empty() ? both : outline.splits[split]) = std::move(images);
  }
  if (both.empty() || outline.splits.contains("train")) return;
  if (const auto val = outline.splits.find("val"); val != outline.splits.end()) {
    const std::set<std::size_t> scored(val->second.begin(), val->second.end());
    std::erase_if(both, [&](std::size_t image) { return scored.contains(image); });
  }
  outline.splits["train"] = both;
}

class YamlReader {
 public:
  YamlReader(const fs::path& file, BoxFolder& folder)
      : file_(plain_path(file)),
        folder_(folder),
        root_(load_bounded_yaml(indented_by_spaces(text_of(file)))) {
    if (!root_.IsMap())
      refuse_label(file_, 1, "it should have entries such as 'names:' and 'train:'");
  }

  [[nodiscard]] bool has_keypoints() const { return root_["kpt_shape"].IsDefined(); }

  [[nodiscard]] BoxClasses classes() const {
    const YAML::Node names = root_["names"];
    const YAML::Node count = root_["nc"];
    BoxClasses classes;
    if (names && names.IsSequence()) classes.names = names.as<std::vector<std::string>>();
    if (names && names.IsScalar())
      classes.names = read_class_names(file_.parent_path() / names.Scalar());
    if (names && names.IsMap()) {
      for (const auto& [number, name] : names.as<std::map<std::int64_t, std::string>>()) {
        if (number != std::ssize(classes.names))
          refuse(names, fmt::format("class {} has no name", classes.names.size()));
        classes.names.push_back(name);
      }
    }
    if (!count) return classes;
    const auto declared = count.as<std::int64_t>();
    classes.named = !classes.names.empty();
    if (!classes.named && declared > kMostClasses)
      refuse(count, fmt::format("nc is {}, over the limit of {}", declared, kMostClasses));
    if (classes.named ? declared != std::ssize(classes.names) : declared < 1)
      refuse(count,
             fmt::format("nc is {}, but there are {} names", declared, classes.names.size()));
    while (std::ssize(classes.names) < declared)
      classes.names.push_back(std::to_string(classes.names.size()));
    return classes;
  }

  void read_splits(Outline& outline) {
    for (const auto& entry : root_) {
      const std::string split(split_named(entry.first.Scalar()));
      if (split.empty() || entry.second.IsNull()) continue;
      for (const std::string& name : entry.second.IsSequence()
                                         ? entry.second.as<std::vector<std::string>>()
                                         : std::vector{entry.second.as<std::string>()}) {
        if (name.empty()) continue;
        const Images images = images_at(locate(name), outline.notes);
        if (images.empty())
          outline.notes.push_back(
              fmt::format("'{}' names '{}', where there are no images", file_.string(), name));
        for (const std::size_t image : images) outline.splits[split].push_back(image);
      }
    }
  }

 private:
  [[noreturn]] void refuse(const YAML::Node& node, std::string_view problem) const {
    refuse_label(file_, node.Mark().line + 1, problem);
  }

  // Such files travel with their data, and keep the paths of where they were written. So a copy
  // beside the file comes first, with as much of the path as is found there.
  [[nodiscard]] fs::path locate(std::string name) const {
    std::ranges::replace(name, '\\', '/');
    const fs::path here = file_.parent_path();
    const YAML::Node base = root_["path"];
    const fs::path written = fs::path(base && base.IsScalar() ? base.Scalar() : "") / name;
    std::error_code unreadable;
    if (fs::path(name).is_relative() && !name.starts_with("..") &&
        fs::exists(here / name, unreadable))
      return here / name;
    if (fs::exists(here / written, unreadable)) return here / written;
    for (auto part = written.begin(); part != written.end(); ++part) {
      fs::path rest;
      for (auto later = part; later != written.end(); ++later) rest /= *later;
      if (!rest.empty() && rest.is_relative() && fs::exists(here / rest, unreadable))
        return here / rest;
    }
    return {};
  }

  Images images_at(const fs::path& path, std::vector<std::string>& notes) {
    if (path.empty()) return {};
    if (!fs::is_directory(path) && !has_image_extension(path.native()))
      return read_list(plain_path(path), folder_, notes);
    folder_.add(labels_beside(plain_path(path)));
    return folder_.add(path);
  }

  fs::path file_;
  BoxFolder& folder_;
  const YAML::Node root_;
};

}  // namespace

Outline read_outline(BoxFolder& folder, const fs::path& yaml) {
  Outline outline;
  if (const fs::path file = yaml.empty() ? find_yaml(folder) : yaml; !file.empty()) {
    try {
      YamlReader reader(file, folder);
      outline = {reader.classes(), reader.has_keypoints(), true};
      if (!plain_path(file).lexically_relative(folder.root()).native().starts_with(".."))
        reader.read_splits(outline);
    } catch (const YAML::Exception& error) {
      refuse_label(file, error.mark.line + 1, error.msg);
    }
  }
  if (outline.classes.names.empty()) outline.classes.names = find_names(folder);
  if (outline.splits.empty()) read_lists(folder, outline);
  return outline;
}

}  // namespace bitflock
