#include "bitflock/data/boxes/folder.h"

#include "bitflock/base/digest.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/boxes/predictions.h"

namespace bitflock {
namespace {

// Up to so many images of one name are all compared with what is sought.
constexpr std::size_t kFewNamesakes = 16;

bool is_for_images(const std::string& part) {
  return lower_case(part) == "images" || lower_case(part) == "jpegimages";
}

bool is_for_labels(const std::string& part) {
  return lower_case(part) == "labels" || lower_case(part) == "annotations";
}

bool holds_masks(const fs::path& folder) {
  const std::string name = lower_case(folder.filename().string());
  return std::ranges::any_of(
      std::array{"segmentation", "mask", "annot", "label", "panoptic"},
      [&](const char* word) { return name.find(word) != std::string::npos; });
}

std::int64_t shared(const std::vector<std::string>& parts, const std::vector<std::string>& others) {
  return std::ranges::count_if(
      parts, [&](const std::string& part) { return std::ranges::count(others, part) > 0; });
}

}  // namespace

fs::path plain_path(const fs::path& path) {
  const fs::path full = fs::absolute(path).lexically_normal();
  return full.has_filename() ? full : full.parent_path();
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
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

void BoxFolder::walk(const fs::path& folder, std::set<fs::path>& above, Numbers& images) {
  const FolderEntries entries = entries_of(folder, is_image_file);
  if (!above.empty() && fs::exists(folder / kRunLockFile)) return;
  const auto [place, is_new] = above.insert(fs::canonical(folder));
  if (!is_new) return;  // a link back to a folder that contains it
  for (const auto* files : {&entries.samples, &entries.others}) {
    for (const std::string& file : *files) {
      if (fs::path(file).filename() != kPredictionsFile) add_file(file, images);
    }
  }
  predicted_.merge(predicted_folders(folder, entries));
  for (const std::string& inner : entries.folders) {
    if (!predicted_.contains(inner)) walk(inner, above, images);
  }
  above.erase(place);
}

void BoxFolder::add_file(const fs::path& file, Numbers& images) {
  if (!is_image_file(file.native())) {
    others_[lower_case(file.extension().string())].insert(file);
    return;
  }
  const auto [entry, is_new] = numbers_.try_emplace(file, images_.size());
  images.push_back(entry->second);
  if (!is_new) return;
  const auto [place, is_first] = numbers_.try_emplace(file.parent_path(), places_.size());
  if (is_first) places_.push_back(place_at(file.parent_path()));
  place_of_.push_back(place->second);
  auto& [all, by_part] = by_stem_[composed(file.stem().native())];
  all.push_back(images_.size());
  images_.push_back(file);
  if (all.size() <= kFewNamesakes) return;
  for (const std::size_t image : std::span(all).last(by_part.empty() ? all.size() : 1)) {
    for (const std::string& part : places_[place_of_[image]].parts) by_part[part].push_back(image);
    by_part["/" + split_of(image)].push_back(image);
  }
}

BoxFolder::Place BoxFolder::place_at(const fs::path& folder) const {
  const fs::path inner = folder.lexically_relative(root_);
  Place place{.parts = Words(inner.begin(), inner.end()),
              .split = split_in(folder),
              .holds_masks = holds_masks(folder),
              .holds_images = std::ranges::any_of(inner, is_for_images)};
  for (const std::string& part : split(folder.native(), "/"))
    place.home += (is_for_images(part) || is_for_labels(part) ? "" : part) + "/";
  return place;
}

Paths BoxFolder::files(const std::string& extension) const {
  const auto found = others_.find(extension);
  return found == others_.end() ? Paths{} : Paths(found->second.begin(), found->second.end());
}

std::string BoxFolder::split_in(const fs::path& path) const {
  const std::string split = split_among(path.lexically_relative(root_));
  return split == kTrainAndVal ? "train" : split;
}

bool BoxFolder::is_derived(std::size_t image) const {
  return std::ranges::any_of(places_[place_of_[image]].parts, [](const std::string& part) {
    return part == "runs" || holds_masks(part);
  });
}

// Each clip of a video has a frame 0. Its rarest folders tell which is meant.
BoxFolder::Numbers BoxFolder::candidates(const Namesakes& namesakes, const Words& parts) {
  const Numbers* rarest = &namesakes.all;
  Numbers few;
  for (const std::string& part : parts) {
    const auto found = namesakes.by_part.find(part);
    if (found == namesakes.by_part.end()) continue;
    const Numbers& holders = found->second;
    if (holders.size() < rarest->size()) rarest = &holders;
    if (holders.size() <= kFewNamesakes) few.insert(few.end(), holders.begin(), holders.end());
  }
  if (few.empty()) return *rarest;
  std::ranges::sort(few);
  return few;
}

std::optional<BoxFolder::Match> BoxFolder::find(std::string name, const fs::path& from) const {
  std::ranges::replace(name, '\\', '/');
  const fs::path named = fs::path(composed(name)).lexically_normal();
  auto found = by_stem_.find(named.stem());
  // A bare name may have dots of its own.
  if (!has_image_extension(name) && named.filename() != from.filename() &&
      by_stem_.contains(named.filename()))
    found = by_stem_.find(named.filename());
  if (found == by_stem_.end()) return std::nullopt;
  Place own = place_at(from.parent_path());
  // Masks may lie among the labels.
  std::erase_if(own.parts, is_for_labels);
  const std::string named_split = split_in(from);
  const fs::path named_folder = named.parent_path();
  const Words named_parts(named_folder.begin(), named_folder.end());
  const std::string named_end = "/" + named.relative_path().native();
  const std::string file_name = "/" + named.filename().native();
  Words sought = own.parts;
  sought.insert(sought.end(), named_parts.begin(), named_parts.end());
  if (!named_split.empty()) sought.push_back("/" + named_split);

  std::optional<Match> best;
  for (const std::size_t image : candidates(found->second, sought)) {
    const Place& place = places_[place_of_[image]];
    if (!place.split.empty() && !own.split.empty() && place.split != own.split) continue;
    const std::string& path = images_[image].native();
    const bool at_home = named_parts.empty() ? place.home == own.home : path.ends_with(named_end);
    std::int64_t closeness =
        16 * shared(place.parts, named_parts) + 4 * shared(place.parts, own.parts);
    for (const auto& [holds, weight] :
         {std::pair(!place.split.empty() && place.split == named_split, 8),
          {!place.holds_masks, 2},
          {path.ends_with(file_name), 1}})
      closeness += holds ? weight : 0;
    // These only break ties.
    for (const bool holds : {preferred_.contains(image), at_home, place.holds_images})
      closeness = 2 * closeness + static_cast<std::int64_t>(holds);
    if (!best || closeness > best->closeness) best = {image, closeness, at_home};
    if (closeness == best->closeness && image != best->image) best->rival = image;
  }
  return best;
}

std::string BoxFolder::doubt_about(const Match& match, const fs::path& from) const {
  if (!match.rival) return "";
  const fs::path& image = images_[match.image];
  const fs::path& rival = images_[*match.rival];
  if (split_of(match.image) == split_of(*match.rival) &&
      digest_of_file(image, "image") == digest_of_file(rival, "image"))
    return "";
  return fmt::format(
      "'{}' may mean '{}' or '{}'; name the right images' folders in a data.yaml, or move the "
      "others away",
      from.string(), image.string(), rival.string());
}

}  // namespace bitflock
