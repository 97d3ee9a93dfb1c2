#include "bitflock/data/boxes/formats.h"

#include <functional>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

using Reader = std::function<LabelSet()>;
using Candidates = std::vector<std::unique_ptr<MatchedLabels>>;

LabelSet read_texts(const BoxFolder& folder, const ClassLists& lists, Shapes shapes) {
  Paths files;
  Paths strays;
  for (const fs::path& file : folder.files(".txt")) {
    if (folder.find(file.filename(), file)) {
      files.push_back(file);
    } else if (std::error_code broken_link;
               fs::exists(file, broken_link) && starts_with_box(file)) {
      const bool has_image =
          has_image_extension(file.stem().native()) && folder.find(file.stem(), file);
      (has_image ? files : strays).push_back(file);
    }
  }
  // Ultralytics' converter leaves DOTA's files beside its own.
  const auto others = std::ranges::stable_partition(files, std::not_fn(starts_as_dota));
  const bool has_yolo = std::any_of(files.begin(), others.begin(), starts_with_box);
  if (has_yolo) files.erase(others.begin(), others.end());
  LabelSet set = has_yolo || others.empty() ? read_yolo(files, lists, shapes)
                                            : read_dota(files, lists, shapes);
  // They are only counted, so their rows need not be sound, and make no classes.
  for (const fs::path& file : strays)
    set.images.push_back({file, {file.filename()}, std::nullopt, Objects(1)});
  return set;
}

// The images that count: those of the outline's splits, if it has any.
std::vector<std::size_t> images_of(const BoxFolder& folder, const Outline& outline) {
  std::vector<std::size_t> images;
  for (const auto& [split, some] : outline.splits)
    images.insert(images.end(), some.begin(), some.end());
  if (!images.empty()) return images;
  for (std::size_t image = 0; image < folder.images().size(); ++image) {
    if (!folder.is_derived(image)) images.push_back(image);
  }
  return images;
}

// Labels of the other candidates, for an image that this one does not know.
const ImageLabels* beyond(const MatchedLabels& one, const Candidates& all,
                          const std::vector<std::size_t>& images) {
  // Converters leave out what does not count.
  const auto counts = [](const Object& object) { return !object.crowd && !object.difficult; };
  for (const std::size_t image : images) {
    if (one.matches.labels.contains(image)) continue;
    for (const auto& other : all) {
      const ImageLabels* labels = other->matches.of(image, "");
      if (labels != nullptr && std::ranges::any_of(labels->objects, counts)) return labels;
    }
  }
  return nullptr;
}

bool labels_each_split(const Matches& matches, const Outline& outline) {
  return !outline.splits.empty() && std::ranges::all_of(outline.splits, [&](const auto& split) {
    return split.first == "test" || std::ranges::any_of(split.second, [&](std::size_t image) {
             return matches.labels.contains(image);
           });
  });
}

std::unique_ptr<MatchedLabels> matched(const Reader& read, const BoxFolder& folder) {
  auto found = std::make_unique<MatchedLabels>(MatchedLabels{read()});
  found->matches = match_images(found->set, folder);
  return found;
}

std::unique_ptr<MatchedLabels> whole_one(Candidates all, const std::vector<std::size_t>& images) {
  const auto file_of = [](const MatchedLabels& one) {
    return one.matches.labels.begin()->second.begin()->second->file.string();
  };
  const auto whole = std::ranges::find_if(
      all, [&](const auto& one) { return beyond(*one, all, images) == nullptr; });
  if (whole == all.end())
    throw InputError(
        "some images have labels only in the format of '{}', and others only in that of '{}'; "
        "convert them to one format, or give one part as --data and the other as data.val",
        beyond(*all.back(), all, images)->file.string(),
        beyond(*all.front(), all, images)->file.string());
  for (const auto& other : all) {
    if (other != *whole)
      (*whole)->set.notes.push_back(
          fmt::format("labels such as '{}' are read, and not those of {} image(s) such as '{}'",
                      file_of(**whole), other->matches.labels.size(), file_of(*other)));
  }
  return std::move(*whole);
}

}  // namespace

std::unique_ptr<MatchedLabels> read_labels(const BoxFolder& folder, const Outline& outline,
                                           const fs::path& only, Shapes shapes) {
  Paths json = only.empty() ? folder.files(".json") : Paths{only};
  Paths geojson = only.empty() ? folder.files(".geojson") : Paths{};
  geojson.insert(geojson.end(), json.begin(), json.end());
  std::vector<Reader> readers = {[&] { return read_xview(geojson); },
                                 [&] { return read_coco(json, shapes); }};
  if (only.empty()) {
    readers.emplace_back([&] { return read_voc(folder.files(".xml"), outline.lists); });
    // A data.yaml speaks for the text files beside it.
    readers.insert(outline.from_yaml ? readers.begin() : readers.end(),
                   [&] { return read_texts(folder, outline.lists, shapes); });
  }
  const std::vector<std::size_t> images = images_of(folder, outline);
  Candidates found;
  Candidates unmatched;
  for (const Reader& read : readers) {
    try {
      auto next = matched(read, folder);
      (next->matches.labels.empty() ? unmatched : found).push_back(std::move(next));
    } catch (const InputError&) {
      // Beside sound labels, such files may be captions, or labels of other classes.
      if (found.empty()) throw;
    }
    if (found.empty()) continue;
    const Matches& first = found.front()->matches;
    if (std::ranges::all_of(images,
                            [&](std::size_t image) { return first.labels.contains(image); }))
      break;
    // Its text files may hold a choice of the classes of the JSON that they were made from.
    if (outline.from_yaml && labels_each_split(first, outline)) json = geojson = {};
  }
  if (found.empty()) {
    for (const auto& one : unmatched) require_no_misnamed(one->set, one->matches, folder);
    return nullptr;
  }
  auto labels = whole_one(std::move(found), images);
  require_no_misnamed(labels->set, labels->matches, folder);
  return labels;
}

}  // namespace bitflock
