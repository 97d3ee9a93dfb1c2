#include "bitflock/data/boxes/matching.h"

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/names.h"

namespace bitflock {
namespace {

struct Claim {
  const ImageLabels* labels;
  BoxFolder::Match match;
  std::size_t rank;  // of the name that found the image

  [[nodiscard]] auto strength() const { return std::pair(rank, match.closeness); }
};
using Claims = std::vector<Claim>;

std::optional<Claim> claim_of(const ImageLabels& labels, const BoxFolder& folder) {
  std::optional<Claim> claim;
  for (std::size_t i = 0; i < labels.names.size() && (!claim || claim->match.rival); ++i) {
    const std::optional<BoxFolder::Match> found = folder.find(labels.names[i], labels.file);
    if (!found) continue;
    if (!claim) claim = Claim{&labels, *found, labels.names.size() - i};
    // A later name may tell a.jpg from a.png.
    if (!found->rival && (found->image == claim->match.image || found->image == claim->match.rival))
      claim->match = *found;
  }
  return claim;
}

// Labels whose image is gone must not take its namesake in another clip.
Claims without_trespassers(const Claims& claims, const BoxFolder& folder, Matches& matches) {
  const auto place_of = [&](const Claim& claim) {
    return folder.images()[claim.match.image].parent_path();
  };
  std::set<fs::path> label_folders;
  std::set<fs::path> image_folders;
  for (const Claim& claim : claims) {
    if (!claim.match.is_at_home) continue;
    label_folders.insert(claim.labels->file.parent_path());
    image_folders.insert(place_of(claim));
  }
  Claims kept;
  for (const Claim& claim : claims) {
    if (!claim.match.is_at_home && label_folders.contains(claim.labels->file.parent_path()) &&
        image_folders.contains(place_of(claim))) {
      matches.without_image.push_back(claim.labels);
    } else {
      kept.push_back(claim);
    }
  }
  return kept;
}

bool have_same_boxes(const ImageLabels& one, const ImageLabels& other) {
  const auto sorted = [](const ImageLabels& labels) {
    std::multiset<std::tuple<std::int64_t, double, double, double, double>> boxes;
    for (const Object& object : labels.objects)
      boxes.emplace(object.label, object.box.left, object.box.top, object.box.right,
                    object.box.bottom);
    return boxes;
  };
  return sorted(one) == sorted(other);
}

// Empty for a file of one image, and for one that may hold the images of several splits.
std::string split_of_file(const Claim& claim, const LabelSet& set, const BoxFolder& folder) {
  if (set.file_for_each) return "";
  const std::string split = split_among(claim.labels->file.lexically_relative(folder.root()));
  return split == kTrainAndVal ? "" : split;
}

// Among the claims on one image.
void settle(Claims claims, const LabelSet& set, const BoxFolder& folder, Matches& matches) {
  const std::size_t image = claims.front().match.image;
  const auto is_general = [&](const Claim& claim) {
    return split_of_file(claim, set, folder).empty();
  };
  // The file that train.json and val.json were cut from may still lie beside them.
  if (claims.size() > 1 && !std::ranges::all_of(claims, is_general))
    std::erase_if(claims, is_general);
  const Claim best = std::ranges::max(claims, {}, &Claim::strength);
  if (const std::string doubt = folder.doubt_about(best.match, best.labels->file); !doubt.empty())
    matches.doubts[image] = matches.doubts[best.match.rival.value_or(image)] = doubt;
  for (const Claim& claim : claims) {
    if (claim.strength() < best.strength()) {
      const bool is_second_set = set.file_for_each && claim.rank == best.rank;
      (is_second_set ? matches.outdone : matches.without_image).push_back(claim.labels);
      continue;
    }
    const ImageLabels*& taken = matches.labels[image][split_of_file(claim, set, folder)];
    if (taken == nullptr || (taken->objects.empty() && !claim.labels->objects.empty()))
      taken = claim.labels;
    if (taken == claim.labels || claim.labels->objects.empty() ||
        have_same_boxes(*taken, *claim.labels))
      continue;
    matches.doubts[image] =
        taken->file == claim.labels->file
            ? fmt::format("'{}' lists '{}' twice, with different boxes; keep one entry",
                          taken->file.string(), folder.images()[image].string())
            : fmt::format("'{}' and '{}' give '{}' different boxes; move one of them away",
                          taken->file.string(), claim.labels->file.string(),
                          folder.images()[image].string());
  }
}

// "img_007", "IMG_7" and "007" give "7".
std::string numbers_in(const std::string& stem) {
  std::string spaced = stem;
  std::ranges::replace_if(spaced, [](char letter) { return letter < '0' || letter > '9'; }, ' ');
  std::string numbers;
  for (const std::string& digits : split(spaced, " ")) {
    if (!digits.empty())
      numbers += digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1)) + " ";
  }
  return numbers.empty() ? lower_case(stem) : numbers;
}

// Images without labels.
class BareImages {
 public:
  BareImages(const Matches& matches, const BoxFolder& folder) : folder_(folder) {
    std::set<std::string> labelled_stems;
    for (const auto& [image, labels] : matches.labels)
      labelled_stems.insert(folder.images()[image].stem());
    for (std::size_t image = 0; image < folder.images().size(); ++image) {
      lie_in_splits_ = lie_in_splits_ || !folder.split_of(image).empty();
      if (matches.labels.contains(image) || folder.is_derived(image)) continue;
      by_split_[folder.split_of(image)].push_back(image);
      const std::string stem = folder.images()[image].stem();
      if (!labelled_stems.contains(stem)) by_numbers_.try_emplace(numbers_in(stem), image);
    }
  }

  /// Those that labels of this split may be meant for.
  [[nodiscard]] std::vector<std::size_t> open_to(const std::string& split) const {
    std::vector<std::size_t> images;
    for (const auto& [own, some] : by_split_) {
      if (own == split || split.empty() || (own.empty() && !lie_in_splits_))
        images.insert(images.end(), some.begin(), some.end());
    }
    return images;
  }

  /// One whose name is this with more or less around it, or in another case.
  [[nodiscard]] std::optional<std::size_t> called_like(const std::string& name) const {
    const std::string stem = lower_case(fs::path(name).stem().native());
    const auto found = by_numbers_.find(numbers_in(stem));
    if (found == by_numbers_.end()) return std::nullopt;
    const std::string other = lower_case(folder_.images()[found->second].stem().native());
    const bool is_alike =
        stem.find(other) != std::string::npos || other.find(stem) != std::string::npos;
    return is_alike ? std::optional(found->second) : std::nullopt;
  }

 private:
  const BoxFolder& folder_;
  std::map<std::string, std::vector<std::size_t>> by_split_;
  std::map<std::string, std::size_t> by_numbers_;
  bool lie_in_splits_ = false;
};

}  // namespace

const ImageLabels* Matches::of(std::size_t image, const std::string& split) const {
  const auto found = labels.find(image);
  if (found == labels.end()) return nullptr;
  const auto own = found->second.find(split);
  return (own == found->second.end() ? found->second.begin() : own)->second;
}

Matches match_images(const LabelSet& set, const BoxFolder& folder) {
  Matches matches;
  Claims claims;
  for (const ImageLabels& labels : set.images) {
    if (const std::optional<Claim> claim = claim_of(labels, folder)) {
      claims.push_back(*claim);
    } else {
      matches.without_image.push_back(&labels);
    }
  }
  if (set.file_for_each) claims = without_trespassers(claims, folder, matches);
  std::map<std::size_t, Claims> by_image;
  for (const Claim& claim : claims) by_image[claim.match.image].push_back(claim);
  for (const auto& [image, rivals] : by_image) settle(rivals, set, folder, matches);
  return matches;
}

// People delete images and leave their labels, and keep a few backgrounds without any.
void require_no_misnamed(const LabelSet& set, const Matches& matches, const BoxFolder& folder) {
  constexpr std::size_t kFew = 2;
  constexpr std::size_t kLabelledForEach = 10;
  const auto split_of = [&](const ImageLabels* labels) {
    return folder.split_in(set.file_for_each ? labels->file.parent_path() : labels->file);
  };
  std::map<std::string, std::vector<const ImageLabels*>> strays;
  for (const ImageLabels* labels : matches.without_image) {
    if (!labels->objects.empty()) strays[split_of(labels)].push_back(labels);
  }
  if (strays.empty()) return;
  std::map<std::string, std::size_t> labelled;
  for (const auto& [image, labels] : matches.labels) ++labelled[split_of(labels.begin()->second)];
  const BareImages bare(matches, folder);
  for (const auto& [split, some] : strays) {
    const std::vector<std::size_t> images = bare.open_to(split);
    const auto refuse = [&, count = some.size()](const ImageLabels& labels, std::size_t image) {
      throw InputError(
          "the labels of {} image(s) match no image, such as those{} in '{}', while images such as "
          "'{}' have none; give labels their images' names, or remove those whose images are gone",
          count, set.file_for_each ? "" : fmt::format(" of '{}'", as_utf8(labels.names.front())),
          labels.file.string(), folder.images()[image].string());
    };
    for (const ImageLabels* labels : some) {
      if (const auto image = bare.called_like(labels->names.front())) refuse(*labels, *image);
    }
    const std::size_t pairs = std::min(some.size(), images.size());
    if (pairs > labelled[split] || (pairs > kFew && kLabelledForEach * pairs > labelled[split]))
      refuse(*some.front(), images.front());
  }
}

}  // namespace bitflock
