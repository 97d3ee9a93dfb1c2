#include "bitflock/data/listing.h"

#include <algorithm>
#include <array>
#include <set>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/array_file.h"
#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/idx.h"
#include "bitflock/data/image.h"
#include "bitflock/data/maps/map_listing.h"

namespace bitflock {

namespace {

constexpr std::array kLitter = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir",
                                "lost+found"};

std::string name_of(const std::string& path) { return fs::path(path).filename(); }

void add_samples(const fs::path& folder, IsSample is_sample, std::set<fs::path>& above,
                 std::vector<std::string>& images) {
  const FolderEntries entries = entries_of(folder, is_sample);
  const auto [place, is_new] = above.insert(fs::canonical(folder));
  if (!is_new) return;  // a link back to a folder that contains it
  images.insert(images.end(), entries.samples.begin(), entries.samples.end());
  for (const std::string& inner : entries.folders) add_samples(inner, is_sample, above, images);
  above.erase(place);
}

std::vector<std::string> list_samples(const fs::path& folder, IsSample is_sample) {
  std::vector<std::string> files;
  std::set<fs::path> above;
  add_samples(folder, is_sample, above, files);
  return files;
}

// The order must not depend on how the file system stores accents.
void sort_paths(std::vector<std::string>& paths) {
  std::ranges::sort(paths);
  if (std::ranges::any_of(paths, [](const std::string& path) { return composed(path) != path; }))
    std::ranges::stable_sort(paths, {}, composed);
}

// People put their runs beside the classes, and a run must not change the data that it resumes on.
bool holds_runs(const fs::path& folder) {
  std::error_code unreadable;
  return std::ranges::any_of(
      fs::recursive_directory_iterator(folder, unreadable),
      [](const fs::directory_entry& entry) { return entry.path().filename() == kRunLockFile; });
}

SplitListing list_split(const fs::path& folder, IsSample is_sample,
                        std::vector<std::string>& notes) {
  const FolderEntries entries = entries_of(folder, is_sample);
  SplitListing split;
  std::vector<std::string> files;
  for (const std::string& class_folder : entries.folders) {
    std::vector<std::string> images = list_samples(class_folder, is_sample);
    if (images.empty() && holds_runs(class_folder)) continue;
    for (std::string& image : images) {
      files.push_back(std::move(image));
      split.labels.push_back(std::ssize(split.folders));
    }
    split.folders.push_back(name_of(class_folder));
  }
  split.files = FileList(files);
  if (entries.samples.empty()) return split;
  const bool has_classes = !split.labels.empty() && split.labels.front() != split.labels.back();
  if (!has_classes || entries.samples.size() >= split.files.size())
    return {.files = FileList(list_samples(folder, is_sample))};
  notes.push_back(fmt::format("{} image(s) in '{}' lie in no class folder and are left out",
                              entries.samples.size(), folder.string()));
  return split;
}

void add_idx_splits(const std::vector<std::string>& files, Listing& listing) {
  for (const std::string& file : files) {
    // Such as train-images-idx3-ubyte.gz, t10k-images.idx3-ubyte or
    // emnist-digits-test-images-idx3-ubyte.
    std::string name = name_of(file);
    if (name.ends_with(".gz")) name.resize(name.size() - 3);
    const std::vector<std::string> words = split(name, "-_.");
    if (words.size() < 4 || !name.ends_with("idx3-ubyte") || words[words.size() - 3] != "images")
      continue;
    const std::string split_name(split_named(words[words.size() - 4]));
    // Sorted, a plain file comes before its gzipped twin.
    if (split_name.empty() || listing.splits.contains(split_name)) continue;
    SplitListing& found = listing.splits[split_name] = {.idx_file = file};
    name[name.rfind('3')] = '1';
    name.replace(name.rfind("images"), std::string_view("images").size(), "labels");
    const fs::path labels = fs::path(file).replace_filename(name);
    for (const fs::path& candidate : {labels, fs::path(labels.string() + ".gz")}) {
      if (found.labels.empty() && fs::exists(candidate)) found.labels = read_idx_labels(candidate);
    }
  }
}

// Without splits if there are no samples.
Listing list_folder(const fs::path& root, bool arrays) {
  const IsSample is_sample = arrays ? has_array_extension : is_image_file;
  Listing listing{.arrays = arrays};
  const FolderEntries entries = entries_of(root, is_sample);
  for (const std::string& folder : entries.folders) {
    const std::string name(split_named(name_of(folder)));
    if (name.empty() || listing.splits.contains(name)) continue;
    SplitListing split = list_split(folder, is_sample, listing.notes);
    if (!split.files.empty()) listing.splits[name] = std::move(split);
  }
  for (const std::string& file : entries.samples) {
    const std::string name(arrays ? split_named(fs::path(file).stem()) : "");
    if (!name.empty()) listing.splits.try_emplace(name, SplitListing{.files = FileList({file})});
  }
  if (listing.splits.empty()) add_idx_splits(entries.others, listing);
  if (!listing.splits.empty()) return listing;
  SplitListing all = list_split(root, is_sample, listing.notes);
  if (!all.files.empty()) listing.splits["all"] = std::move(all);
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
  return list_samples(folder, is_image_file);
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
  if (Listing found = sought.maps ? list_maps(root, sought.heads) : Listing{};
      !found.splits.empty())
    return found;
  std::string box_error;
  try {
    Listing found = sought.boxes ? list_boxes(root, sought.skips_damaged) : Listing{};
    if (!found.splits.empty()) return found;
  } catch (const InputError& error) {
    if (!fs::is_directory(root, unreadable)) throw;
    box_error = error.what();
  }
  Listing listing = list_folder(root, false);
  if (listing.splits.empty()) listing = list_folder(root, true);
  if (listing.splits.empty()) {
    throw InputError(
        "data folder '{}' holds no images; it needs JPEG, PNG, WebP, BMP or TIFF files, IDX files, "
        "or .npy or .npz arrays",
        root.string());
  }
  listing.box_error = box_error;
  // A split's own folder may be given, with the class list beside it.
  const fs::path full = fs::canonical(root);
  const bool is_split = !split_named(full.filename()).empty();
  for (const fs::path& list :
       {root / "classes.txt", (is_split ? full.parent_path() : root) / "classes.txt"}) {
    if (listing.classes.empty() && fs::exists(list)) listing.classes = read_class_names(list);
  }
  return listing;
}

}  // namespace bitflock
