#include "bitflock/data/boxes/folder.h"

#include <cctype>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

// Its runs of letters, in lower case.
std::vector<std::string> words_in(const std::string& text) {
  std::string spaced = lower_case(text);
  std::ranges::replace_if(
      spaced, [](unsigned char letter) { return std::isalpha(letter) == 0; }, ' ');
  std::vector<std::string> words = split(spaced, " ");
  std::erase(words, "");
  return words;
}

bool holds_masks(const fs::path& folder) {
  const std::string name = lower_case(folder.filename().string());
  return std::ranges::any_of(
      std::array{"segmentation", "mask", "annot", "label", "panoptic"},
      [&](const char* word) { return name.find(word) != std::string::npos; });
}

}  // namespace

fs::path plain_path(const fs::path& path) {
  const fs::path full = fs::absolute(path).lexically_normal();
  return full.has_filename() ? full : full.parent_path();
}

fs::path labels_beside(const fs::path& images) {
  fs::path below;
  for (fs::path above = images; above.has_filename(); above = above.parent_path()) {
    if (above.filename() == "images" || above.filename() == "JPEGImages")
      return plain_path(above.parent_path() / "labels" / below);
    below = above.filename() / below;
  }
  return {};
}

BoxFolder::BoxFolder(const fs::path& root) : root_(plain_path(root)) { add(root_); }

std::vector<std::size_t> BoxFolder::add(const fs::path& path) {
  std::vector<std::size_t> images;
  std::set<fs::path> above;
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable)) {
    walk(plain_path(path), above, images);
  } else if (fs::exists(path, unreadable)) {
    add_file(plain_path(path), images);
  }
  return images;
}

void BoxFolder::walk(const fs::path& folder, std::set<fs::path>& above,
                     std::vector<std::size_t>& images) {
  const FolderEntries entries = entries_of(folder, is_image_file);
  const bool is_output = std::ranges::any_of(
      entries.others, [](const fs::path& file) { return file.filename() == kPredictionsFile; });
  if (!above.empty() && (is_output || fs::exists(folder / kRunLockFile))) return;
  const auto [place, is_new] = above.insert(fs::canonical(folder));
  if (!is_new) return;  // a link back to a folder that contains it
  for (const auto* files : {&entries.samples, &entries.others}) {
    for (const std::string& file : *files) add_file(file, images);
  }
  for (const std::string& inner : entries.folders) walk(inner, above, images);
  above.erase(place);
}

void BoxFolder::add_file(const fs::path& file, std::vector<std::size_t>& images) {
  if (!is_image_file(file.native())) {
    others_[lower_case(file.extension().string())].insert(file);
    return;
  }
  const auto [entry, is_new] = numbers_.try_emplace(file, images_.size());
  images.push_back(entry->second);
  if (!is_new) return;
  by_stem_[composed(file.stem().native())].push_back(images_.size());
  images_.push_back(file);
}

Paths BoxFolder::files(const std::string& extension) const {
  const auto found = others_.find(extension);
  return found == others_.end() ? Paths{} : Paths(found->second.begin(), found->second.end());
}

std::string BoxFolder::split_in(const fs::path& path) const {
  std::string split;
  for (const std::string& word : words_in(path.lexically_relative(root_))) {
    const std::string_view named = word == "trainval" ? "train" : split_named(word);
    if (!named.empty()) split = named;
  }
  return split;
}

std::optional<BoxFolder::Match> BoxFolder::find(std::string name, const fs::path& from) const {
  std::ranges::replace(name, '\\', '/');
  const fs::path named = composed(name);
  auto found = by_stem_.find(named.stem());
  // A bare name may have dots of its own.
  if (!has_image_extension(name) && named.filename() != from.filename() &&
      by_stem_.contains(named.filename()))
    found = by_stem_.find(named.filename());
  if (found == by_stem_.end()) return std::nullopt;
  const std::string own_split = split_in(from.parent_path());
  const std::string named_split = split_in(from);
  const auto shared = [](const fs::path& folder, const fs::path& other) {
    return std::ranges::count_if(
        folder, [&](const fs::path& part) { return std::ranges::count(other, part) > 0; });
  };
  std::optional<Match> best;
  for (const std::size_t image : found->second) {
    const fs::path folder = images_[image].parent_path();
    const fs::path inner = folder.lexically_relative(root_);
    const std::string split = split_in(folder);
    if (!split.empty() && !own_split.empty() && split != own_split) continue;
    const std::int64_t closeness =
        16 * shared(inner, named.parent_path()) + (!split.empty() && split == named_split ? 8 : 0) +
        4 * shared(inner, from.parent_path().lexically_relative(root_)) +
        (holds_masks(folder) ? 0 : 2) + (images_[image].filename() == named.filename() ? 1 : 0);
    if (!best || closeness > best->closeness) best = {image, closeness};
  }
  return best;
}

}  // namespace bitflock
