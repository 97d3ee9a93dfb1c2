#include "bitflock/data/boxes/box_listing.h"

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/boxes/outline.h"

namespace bitflock {
namespace {

using Splits = std::map<std::string, std::vector<std::size_t>>;

struct Matches {
  std::map<std::size_t, const ImageLabels*> labels;  // by image
  std::vector<const ImageLabels*> without_image;
};

Matches match(const LabelSet& set, const BoxFolder& folder) {
  Matches matches;
  std::map<std::size_t, std::pair<std::size_t, std::int64_t>> claims;
  for (const ImageLabels& labels : set.images) {
    std::optional<BoxFolder::Match> found;
    std::size_t rank = labels.names.size();
    for (const std::string& name : labels.names) {
      if (found = folder.find(name, labels.file); found) break;
      --rank;
    }
    if (!found) {
      matches.without_image.push_back(&labels);
    } else if (const std::pair claim{rank, found->closeness}; claim > claims[found->image]) {
      claims[found->image] = claim;
      matches.labels[found->image] = &labels;
    }
  }
  return matches;
}

// The labels of the first format that describes some of the images.
LabelSet read_labels(const BoxFolder& folder, const Outline& outline, const fs::path& only) {
  const Paths json = only.empty() ? folder.files(".json") : Paths{only};
  Paths geojson = only.empty() ? folder.files(".geojson") : Paths{};
  geojson.insert(geojson.end(), json.begin(), json.end());
  Paths texts = folder.files(".txt");
  std::erase_if(texts, [&](const fs::path& file) { return !folder.find(file.filename(), file); });
  using Reader = std::function<LabelSet()>;
  const Reader yolo = [&] { return read_yolo(texts, outline.classes, outline.keypoints); };
  std::vector<Reader> readers = {[&] { return read_xview(geojson); },
                                 [&] { return read_coco(json); }};
  if (only.empty()) {
    readers.emplace_back([&] {
      return read_voc(folder.files(".xml"),
                      outline.classes.named ? outline.classes.names : std::vector<std::string>{});
    });
    // A data.yaml speaks for the text files beside it.
    readers.insert(outline.from_yaml ? readers.begin() : readers.end(), yolo);
  }
  for (const Reader& read : readers) {
    LabelSet set = read();
    if (!match(set, folder).labels.empty()) return set;
  }
  return {};
}

Splits splits_by_names(const LabelSet& set, const Matches& matches, const BoxFolder& folder) {
  Splits splits;
  std::map<fs::path, std::string> labelled_folders;
  for (const auto& [image, labels] : matches.labels) {
    const fs::path place = folder.images()[image].parent_path();
    std::string split =
        folder.split_in(set.file_for_each ? labels->file.parent_path() : labels->file);
    // One xView file may label the images of several splits.
    if (split.empty() || (!set.lists_background && !folder.split_in(place).empty()))
      split = folder.split_in(place);
    if (split.empty()) split = "train";
    splits[split].push_back(image);
    std::string& of_folder = labelled_folders.try_emplace(place, split).first->second;
    if (of_folder != split) of_folder = "train";
  }
  for (std::size_t image = 0; image < folder.images().size() && !set.lists_background; ++image) {
    const auto found = labelled_folders.find(folder.images()[image].parent_path());
    if (found != labelled_folders.end() && !matches.labels.contains(image))
      splits[found->second].push_back(image);
  }
  return splits;
}

// Brings boxes into their images, and counts what that changes.
class Fitter {
 public:
  Objects fit(const ImageLabels& labels, const ImageHeader& header) {
    // Labels are often rounded to a few digits.
    constexpr double kRounding = 0.01;
    const Size declared = labels.declared.value_or(header.size);
    const bool as_stored =
        declared != header.size && header.orientation.upright(declared) == header.size;
    const Rect whole = Rect::of(header.size);
    Objects objects;
    for (Object object : labels.objects) {
      const Rect box = as_stored && declared != Size{1, 1}
                           ? header.orientation.upright(object.box, declared)
                           : Framing{whole, Rect::of(declared)}.to_image(object.box);
      object.box = box.within(whole);
      const bool clipped = box.within(whole.grown(kRounding)).area() < box.area();
      if (!object.box.empty()) objects.push_back(object);
      if (!object.box.empty() && !clipped) continue;
      ++(object.box.empty() ? dropped_ : clipped_);
      if (first_.empty()) first_ = labels.file;
    }
    return objects;
  }

  [[nodiscard]] std::string warning() const {
    if (first_.empty()) return "";
    return fmt::format(
        "{} box(es) reached past their image and were clipped, and {} empty one(s) were dropped; "
        "the first is in '{}'",
        clipped_, dropped_, first_.string());
  }

 private:
  std::int64_t clipped_ = 0;
  std::int64_t dropped_ = 0;
  fs::path first_;
};

std::optional<ImageHeader> header_if_whole(const std::string& file, bool skips_damaged) {
  try {
    return header_of_file(file);
  } catch (const InputError&) {
    if (!skips_damaged) throw;
    return std::nullopt;
  }
}

Listing listing_of(const Splits& splits, const LabelSet& set, const Matches& matches,
                   const BoxFolder& folder, bool skips_damaged) {
  Listing listing;
  Fitter fitter;
  std::map<std::size_t, std::pair<ImageHeader, Objects>> fitted;  // splits may share images
  for (auto [name, images] : splits) {
    if (std::ranges::none_of(images,
                             [&](std::size_t image) { return matches.labels.contains(image); })) {
      listing.notes.push_back(fmt::format("the {} images have no labels and are left out", name));
      continue;
    }
    std::ranges::sort(images, {}, [&](std::size_t image) {
      return std::pair(composed(folder.images()[image].native()), image);
    });
    images.erase(std::ranges::unique(images).begin(), images.end());
    std::vector<std::string> files;
    BoxLabels labels{.classes = set.classes};
    for (const std::size_t image : images) {
      files.push_back(folder.images()[image]);
      const auto [entry, is_new] = fitted.try_emplace(image);
      auto& [header, objects] = entry->second;
      if (const auto read = is_new ? header_if_whole(files.back(), skips_damaged) : std::nullopt) {
        header = *read;
        if (matches.labels.contains(image)) objects = fitter.fit(*matches.labels.at(image), header);
      }
      labels.annotations.headers.push_back(header);
      labels.annotations.objects.push_back(objects);
    }
    listing.splits[name] = {.files = FileList(files),
                            .boxes = std::make_shared<BoxLabels>(std::move(labels))};
  }
  if (listing.splits.size() == 1) listing.splits = {{"all", listing.splits.begin()->second}};
  if (!fitter.warning().empty()) listing.warnings.push_back(fitter.warning());
  return listing;
}

}  // namespace

Listing list_boxes(const fs::path& root, bool skips_damaged) {
  std::error_code unreadable;
  const fs::path file = fs::is_regular_file(root, unreadable) ? plain_path(root) : fs::path();
  const bool is_json = lower_case(file.extension().string()).ends_with("json");
  BoxFolder folder(file.empty() ? root : file.parent_path());
  if (is_json && folder.images().empty()) folder = BoxFolder(folder.root().parent_path());
  folder.add(labels_beside(folder.root()));

  const Outline outline = is_json ? Outline{} : read_outline(folder, file);
  const LabelSet set = read_labels(folder, outline, is_json ? file : fs::path());
  const Matches matches = match(set, folder);
  if (matches.labels.empty()) return {};
  Listing listing =
      listing_of(outline.splits.empty() ? splits_by_names(set, matches, folder) : outline.splits,
                 set, matches, folder, skips_damaged);
  listing.notes.insert(listing.notes.end(), outline.notes.begin(), outline.notes.end());
  if (!matches.without_image.empty()) {
    const ImageLabels& first = *matches.without_image.front();
    listing.notes.push_back(fmt::format("{} labelled image(s) are not there, such as '{}' of '{}'",
                                        matches.without_image.size(), first.names.back(),
                                        first.file.string()));
  }
  return listing;
}

}  // namespace bitflock
