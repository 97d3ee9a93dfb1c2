#include "bitflock/data/boxes/box_listing.h"

#include "bitflock/data/boxes/fitting.h"
#include "bitflock/data/boxes/formats.h"
#include "bitflock/data/boxes/splits.h"

namespace bitflock {
namespace {

using Images = std::vector<std::size_t>;

// Each image's header and boxes, read once although splits may share it.
class Annotator {
 public:
  Annotator(const SplitImages& splits, const Matches& matches, const BoxFolder& folder,
            bool skips_damaged)
      : matches_(matches) {
    std::vector<LabelledImage> labelled;
    for (const auto& [split, images] : splits) {
      if (!has_labels(images)) continue;
      for (const std::size_t image : images) {
        if (matches.doubts.contains(image)) throw InputError("{}", matches.doubts.at(image));
        if (!headers_.contains(image))
          headers_[image] = header_if_whole(folder.images()[image], skips_damaged);
        const std::optional<ImageHeader>& header = headers_[image];
        const ImageLabels* labels = matches.of(image, split);
        if (labels != nullptr && header && places_.try_emplace(labels, labelled.size()).second)
          labelled.push_back({labels, *header, split});
      }
    }
    fitted_ = fit_boxes(labelled);
  }

  [[nodiscard]] const FittedBoxes& fitted() const { return fitted_; }

  [[nodiscard]] bool has_labels(const Images& images) const {
    return std::ranges::any_of(images,
                               [&](std::size_t image) { return matches_.labels.contains(image); });
  }

  [[nodiscard]] Annotations of(const std::string& split, const Images& images) const {
    Annotations annotations;
    for (const std::size_t image : images) {
      const auto place = places_.find(matches_.of(image, split));
      annotations.headers.push_back(headers_.at(image).value_or(ImageHeader{}));
      annotations.objects.push_back(place == places_.end() ? Objects{}
                                                           : fitted_.objects[place->second]);
    }
    return annotations;
  }

 private:
  static std::optional<ImageHeader> header_if_whole(const std::string& file, bool skips_damaged) {
    try {
      return header_of_file(file);
    } catch (const InputError&) {
      if (!skips_damaged) throw;
      return std::nullopt;
    }
  }

  const Matches& matches_;
  std::map<std::size_t, std::optional<ImageHeader>> headers_;
  std::map<const ImageLabels*, std::size_t> places_;
  FittedBoxes fitted_;
};

void sort_by_name(Images& images, const BoxFolder& folder) {
  std::set<std::pair<std::string, std::size_t>> named;
  for (const std::size_t image : images)
    named.emplace(composed(folder.images()[image].native()), image);
  images.clear();
  for (const auto& [name, image] : named) images.push_back(image);
}

std::vector<std::string> unused_in(const Matches& matches, const BoxFolder& folder) {
  std::vector<std::string> notes;
  if (!matches.without_image.empty()) {
    const ImageLabels& first = *matches.without_image.front();
    notes.push_back(fmt::format("{} labelled image(s) are not there, such as '{}' of '{}'",
                                matches.without_image.size(), first.names.back(),
                                first.file.string()));
  }
  if (!matches.outdone.empty())
    notes.push_back(fmt::format(
        "{} label file(s) are left out, as others lie nearer to their images, such as '{}'",
        matches.outdone.size(), matches.outdone.front()->file.string()));
  if (!folder.predicted().empty())
    notes.push_back(fmt::format("{} folder(s) that 'predict' wrote are left out, such as '{}'",
                                folder.predicted().size(), *folder.predicted().begin()));
  return notes;
}

}  // namespace

Listing list_boxes(const fs::path& root, bool skips_damaged, Shapes shapes) {
  std::error_code unreadable;
  const fs::path file = fs::is_regular_file(root, unreadable) ? plain_path(root) : fs::path();
  const bool is_json = lower_case(file.extension().string()).ends_with("json");
  BoxFolder folder(file.empty() ? root : file.parent_path());
  if (is_json && folder.images().empty()) folder = BoxFolder(folder.root().parent_path());
  folder.add(labels_beside(folder.root()));

  const Outline outline = is_json ? Outline{} : read_outline(folder, file);
  const auto labels = read_labels(folder, outline, is_json ? file : fs::path(), shapes);
  if (!labels) return {};
  if (!outline.error.empty()) throw InputError("{}", outline.error);
  Division division = divide(labels->set, labels->matches, folder, outline, is_json);
  for (auto& [name, images] : division.splits) sort_by_name(images, folder);
  const Annotator annotator(division.splits, labels->matches, folder, skips_damaged);

  Listing listing;
  for (const auto& [name, images] : division.splits) {
    std::vector<std::string> files;
    for (const std::size_t image : images) files.push_back(folder.images()[image]);
    SplitListing& split = listing.splits[name] = {.files = FileList(files)};
    if (annotator.has_labels(images))
      split.boxes = std::make_shared<BoxLabels>(
          BoxLabels{annotator.of(name, images), labels->set.classes, division.is_for_training});
  }
  for (const auto& notes : {outline.notes, labels->set.notes, division.notes,
                            annotator.fitted().notes, unused_in(labels->matches, folder)})
    listing.notes.insert(listing.notes.end(), notes.begin(), notes.end());
  if (!annotator.fitted().warning.empty()) listing.warnings.push_back(annotator.fitted().warning);
  return listing;
}

}  // namespace bitflock
