#include "bitflock/data/listing.h"

#include "bitflock/base/activity.h"
#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/class_folders.h"
#include "bitflock/data/label_columns.h"
#include "bitflock/data/maps/kind.h"
#include "bitflock/data/maps/map_listing.h"

namespace bitflock {

namespace {

constexpr std::array kLitter = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir",
                                "lost+found"};

// The order must not depend on how the file system stores accents.
void sort_paths(std::vector<std::string>& paths) {
  std::ranges::sort(paths);
  if (std::ranges::any_of(paths, [](const std::string& path) { return composed(path) != path; }))
    std::ranges::stable_sort(paths, {}, composed);
}

// Without splits if there are no samples.
Listing list_classes(const fs::path& given, const Sought& sought) {
  const fs::path root = folder_of_splits(given);
  Listing listing = list_class_folders(root, false, sought);
  if (listing.splits.empty()) listing = list_class_folders(root, true, sought);
  if (listing.splits.empty()) return listing;
  // A split's own folder may be given, with the class list beside it.
  const fs::path full = fs::canonical(root);
  const bool is_split = !split_named(full.filename()).empty();
  for (const fs::path& folder : {root, is_split ? full.parent_path() : given}) {
    if (listing.classes.empty() && fs::exists(folder / "classes.txt"))
      listing.classes = read_class_names(folder / "classes.txt");
  }
  if (!listing.arrays) read_label_tables(root, listing);
  doubt_missing_split(root, listing);
  return listing;
}

}  // namespace

FolderEntries entries_of(const fs::path& folder, IsSample is_sample) {
  const UsingFile use("listing", folder);
  FolderEntries entries;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || std::ranges::count(kLitter, name) > 0) continue;
    std::error_code broken_link;
    if (entry.is_directory(broken_link)) {
      entries.folders.push_back(entry.path());
    } else {
      (is_sample(entry.path().native()) ? entries.samples : entries.others).push_back(entry.path());
    }
  }
  if (error) throw InputError("cannot read data folder '{}': {}", folder.string(), error.message());
  for (auto* kind : {&entries.folders, &entries.samples, &entries.others}) sort_paths(*kind);
  return entries;
}

std::string_view split_named(const std::string& name) {
  const std::string word = lower_case(name);
  if (word == "train" || word == "training") return "train";
  if (word == "val" || word == "valid" || word == "validation") return "val";
  if (word == "test" || word == "testing" || word == "t10k") return "test";
  return "";
}

std::vector<std::string> list_images(const fs::path& folder) {
  std::vector<std::string> unread;
  return list_samples(folder, is_image_file, unread);
}

std::vector<std::string> read_class_names(const fs::path& path) {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (std::string& line : split(read_text(path, "class list"), "\r\n")) {
    if (line.empty()) continue;
    line = composed(line);
    if (!seen.insert(line).second)
      throw InputError("'{}' lists class '{}' twice", path.string(), line);
    names.push_back(std::move(line));
  }
  if (names.empty())
    throw InputError("'{}' is empty; list one class a line, or remove it", path.string());
  return names;
}

Listing list_data(const fs::path& root, const Sought& sought) {
  std::error_code unreadable;
  if (has_array_extension(root.native()) && fs::is_regular_file(root, unreadable))
    return {.splits = {{"all", {.files = FileList({root.native()})}}}, .arrays = true};
  Listing found = sought.maps ? list_maps(root, sought) : Listing{};
  const std::string map_error = found.label_error;
  std::string box_error;
  try {
    if (sought.boxes && found.splits.empty())
      found = list_boxes(root, sought.skips_damaged, sought.shapes);
  } catch (const InputError& error) {
    if (!fs::is_directory(root, unreadable)) throw;
    box_error = error.what();
  }
  if (!found.splits.empty()) {
    const auto list = found.splits.find("all");
    if (sought.maps && is_list_file(root) && list != found.splits.end() &&
        list->second.maps.empty())
      read_label_tables(root, found);
    doubt_missing_split(root, found);
    return found;
  }
  Listing listing = list_classes(root, sought);
  if (listing.splits.empty())
    throw InputError(
        "data folder '{}' holds no images; it needs JPEG, PNG, WebP, BMP or TIFF files, IDX files, "
        "or .npy or .npz arrays",
        root.string());
  listing.box_error = box_error;
  if (sought.maps) listing.label_error = map_error;
  return listing;
}

std::vector<std::string> roles_in(const Listing& listing) {
  std::set<std::string> roles;
  for (const auto& [name, split] : listing.splits) {
    for (const auto& [role, files] : split.maps) roles.insert(role);
  }
  roles.erase(std::string(kPreviousFrames));
  return {roles.begin(), roles.end()};
}

const BoxClasses* box_classes_in(const Listing& listing) {
  for (const char* name : {"train", "all", "val", "test"}) {
    const auto found = listing.splits.find(name);
    if (found != listing.splits.end() && found->second.boxes) return &found->second.boxes->classes;
  }
  return nullptr;
}

bool has_class_folders(const Listing& listing) {
  return std::ranges::any_of(listing.splits,
                             [](const auto& split) { return split.second.folders.size() > 1; });
}

}  // namespace bitflock
