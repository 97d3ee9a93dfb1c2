#include "bitflock/data/boxes/outline.h"

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

using Images = std::vector<std::size_t>;

std::string outline_text(const fs::path& file) {
  return read_text(file, "description of the data");
}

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

struct Yamls {
  Paths outer;  // each describes a dataset
  Paths inner;  // in the folders below those
};

Yamls find_yamls(const BoxFolder& folder, const fs::path& given) {
  Paths files = folder.files(".yaml");
  std::ranges::copy(folder.files(".yml"), std::back_inserter(files));
  std::ranges::stable_partition(files, [](const fs::path& file) { return file.stem() == "data"; });
  files = by_depth(std::move(files));
  std::erase_if(files, std::not_fn(describes_data));
  Yamls yamls;
  if (!given.empty()) yamls.outer = {given};
  for (const fs::path& file : files) {
    const auto above = std::ranges::find_if(
        yamls.outer, [&](const fs::path& outer) { return lies_in(file, outer.parent_path()); });
    if (above == yamls.outer.end()) {
      yamls.outer.push_back(file);
    } else if (above->parent_path() != file.parent_path()) {
      yamls.inner.push_back(file);
    } else if (given.empty() && above->stem() != "data" &&
               outline_text(file) != outline_text(*above)) {
      throw InputError("both '{}' and '{}' describe the data; give one of them as --data",
                       above->string(), file.string());
    }
  }
  for (const fs::path& above : folders_above(folder)) {
    const fs::path file = above / "data.yaml";
    if (yamls.outer.empty() && fs::exists(file) && describes_data(file)) yamls.outer = {file};
  }
  return yamls;
}

void add_class_lists(const BoxFolder& folder, const Paths& inner_yamls, ClassLists& lists) {
  Paths files = folder.files(".names");
  std::ranges::copy(folder.files(".labels"), std::back_inserter(files));
  for (const fs::path& file : folder.files(".txt")) {
    if (file.filename() == "classes.txt") files.push_back(file);
  }
  for (const fs::path& above : folders_above(folder)) {
    if (files.empty() && fs::exists(above / "classes.txt")) files.push_back(above / "classes.txt");
  }
  files.insert(files.end(), inner_yamls.begin(), inner_yamls.end());
  for (const fs::path& file : by_depth(std::move(files))) {
    ClassList list{file};
    try {
      list = std::ranges::count(inner_yamls, file) > 0 ? classes_in_yaml(file)
                                                       : ClassList{file, {read_class_names(file)}};
    } catch (const InputError& error) {
      list.error = error.what();
    }
    if (!list.classes.names.empty() || !list.error.empty()) lists.add(std::move(list), false);
  }
}

// Datasets that lie side by side are joined. Another division of the same images, such as a further
// fold, only adds the splits that are lacking.
class Joiner {
 public:
  explicit Joiner(SplitImages& joined) : joined_(joined) {}

  void add(const SplitImages& splits, bool is_other_division = false) {
    for (const auto& [split, images] : splits) {
      is_other_division = is_other_division || std::ranges::any_of(images, [&](std::size_t image) {
                            return taken_.contains(image);
                          });
    }
    for (const auto& [split, images] : splits) {
      if (is_other_division && joined_.contains(split)) continue;
      std::ranges::copy(images, std::back_inserter(joined_[split]));
      taken_.insert(images.begin(), images.end());
    }
  }

 private:
  SplitImages& joined_;
  std::set<std::size_t> taken_;
};

// The lists in one folder.
SplitImages read_lists(const Paths& files, BoxFolder& folder, Outline& outline) {
  SplitImages splits;
  for (const fs::path& file : files) {
    const std::string split = split_among(file.stem());
    const Images images = read_image_list(file, folder, outline);
    if (images.empty())
      outline.missing.try_emplace(split,
                                  fmt::format("'{}' lists no image that is there", file.string()));
    for (const std::size_t image : images) splits[split].push_back(image);
  }
  auto both = splits.extract(std::string(kTrainAndVal));
  if (!both || splits.contains("train")) return splits;
  if (const auto val = splits.find("val"); val != splits.end()) {
    const std::set<std::size_t> scored(val->second.begin(), val->second.end());
    std::erase_if(both.mapped(), [&](std::size_t image) { return scored.contains(image); });
  }
  if (!both.mapped().empty()) splits["train"] = both.mapped();
  return splits;
}

// Called as a split is, or if not `exactly`, with that among other words: '2007_val.txt'.
void read_all_lists(BoxFolder& folder, bool exactly, Outline& outline) {
  Paths places;
  std::map<fs::path, Paths> lists;
  for (const fs::path& file : by_depth(folder.files(".txt"))) {
    const std::string name = lower_case(file.stem().string());
    if (split_among(name).empty() || (exactly && split_named(name).empty() && name != kTrainAndVal))
      continue;
    if (folder.find(file.filename(), file) || starts_with_box(file) ||
        (!exactly && size_of_file(file, "list") == 0))
      continue;  // an image's labels
    if (!lists.contains(file.parent_path())) places.push_back(file.parent_path());
    lists[file.parent_path()].push_back(file);
  }
  // Pascal VOC has lists for its other tasks beside the main ones.
  std::ranges::stable_partition(places,
                                [](const fs::path& place) { return place.filename() == "Main"; });
  Joiner joiner(outline.splits);
  for (const fs::path& place : places) {
    joiner.add(read_lists(lists[place], folder, outline),
               place.filename() != "Main" && lists.contains(place.parent_path() / "Main"));
  }
}

// Names in a list then say less than the folders do.
bool lies_in_splits(const BoxFolder& folder) {
  for (std::size_t image = 0; image < folder.images().size(); ++image) {
    if (!folder.split_of(image).empty()) return true;
  }
  return false;
}

Images listed_images(const std::string& line, const fs::path& list, BoxFolder& folder,
                     Outline& outline) {
  Images found = has_image_extension(line) ? folder.add(list.parent_path() / line) : Images{};
  if (!found.empty() && !lies_in(folder.images()[found[0]], folder.root())) {
    fs::path label = folder.images()[found[0]];
    folder.add(label.replace_extension(".txt"));
    folder.add(labels_beside(label.parent_path()) / label.filename());
  }
  if (!found.empty()) return found;
  for (const std::string& name : {line, split(line, " \t").front()}) {
    const auto match = folder.find(name, list);
    if (!match) continue;
    if (outline.error.empty()) outline.error = folder.doubt_about(*match, list);
    return {match->image};
  }
  return {};
}

}  // namespace

Images read_image_list(const fs::path& file, BoxFolder& folder, Outline& outline) {
  Images images;
  std::int64_t missing = 0;
  for (const std::string& line : split(decode_text(read_file(file, "list of images")), "\r\n")) {
    if (line.empty()) continue;
    const Images found = listed_images(line, file, folder, outline);
    missing += found.empty() ? 1 : 0;
    images.insert(images.end(), found.begin(), found.end());
  }
  if (missing > 0 && !images.empty())
    outline.notes.push_back(
        fmt::format("{} image(s) that '{}' lists are not there", missing, file.string()));
  return images;
}

Outline read_outline(BoxFolder& folder, const fs::path& yaml) {
  Outline outline;
  const Yamls yamls = find_yamls(folder, yaml);
  Joiner joiner(outline.splits);
  for (const fs::path& file : yamls.outer) {
    outline.from_yaml = true;
    outline.lists.add(classes_in_yaml(file), true);
    if (lies_in(file, folder.root())) joiner.add(splits_in_yaml(file, folder, outline));
  }
  add_class_lists(folder, yamls.inner, outline.lists);
  if (outline.splits.empty()) read_all_lists(folder, true, outline);
  if (outline.splits.empty() && !lies_in_splits(folder)) {
    // Such a file may as well be a log, so it counts only if it names images to score.
    Outline worded;
    read_all_lists(folder, false, worded);
    if (worded.splits.contains("val") || worded.splits.contains("test")) {
      outline.splits = worded.splits;
      std::ranges::copy(worded.notes, std::back_inserter(outline.notes));
      if (outline.error.empty()) outline.error = worded.error;
    }
  }
  for (const auto& [split, images] : outline.splits) {
    for (const std::size_t image : images) folder.prefer(image);
  }
  return outline;
}

}  // namespace bitflock
