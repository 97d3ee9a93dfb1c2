#include "bitflock/data/maps/map_listing.h"

#include <ranges>

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/folder.h"
#include "bitflock/data/class_folders.h"
#include "bitflock/data/maps/kind.h"
#include "bitflock/data/maps/list_lines.h"
#include "bitflock/data/maps/roles.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

// Files by their numbers in the folder.
struct Sample {
  std::size_t image;
  std::map<std::string, std::size_t> targets;
};
using Splits = std::map<std::string, std::vector<Sample>>;

// A folder that holds all the images says nothing about any.
fs::path shared_folder(const Paths& files) {
  fs::path shared = files.empty() ? fs::path() : files[0].parent_path();
  for (const fs::path& file : files) {
    while (!file.native().starts_with((shared / "").native())) shared = shared.parent_path();
  }
  return shared;
}

class Pairing {
 public:
  Pairing(const BoxFolder& folder, const Words& heads) : folder_(folder) {
    const std::size_t skipped = (shared_folder(folder.images()) / "").native().size();
    for (const fs::path& file : folder.images()) {
      const std::size_t number = files_.size();
      files_.push_back(NamedFile::of(file.native().substr(skipped), heads));
      by_name_[file.filename()].push_back(number);
      if (files_.back().role.empty()) inputs_[files_.back().key].push_back(number);
    }
    for (std::size_t number = 0; number < files_.size(); ++number) pair(number);
  }

  [[nodiscard]] bool has_pairs() const { return !targets_.empty(); }
  [[nodiscard]] std::size_t strays() const { return strays_.size(); }
  [[nodiscard]] std::string first_stray() const { return folder_.images()[strays_.front()]; }

  /// Why the pairs that were found cannot be all, if many images and many targets are left over.
  [[nodiscard]] std::string mismatch() const {
    std::size_t inputs = 0;
    std::vector<std::size_t> bare;
    for (std::size_t image = 0; image < files_.size(); ++image) {
      // KITTI's drives are fetched one by one, and its depth maps all at once.
      if (!files_[image].role.empty() || files_[image].key.find(' ') != std::string::npos) continue;
      ++inputs;
      if (!targets_.contains(image)) bare.push_back(image);
    }
    if (10 * std::min(bare.size(), strays()) <= inputs) return "";
    return fmt::format(
        "{} targets belong to no image, such as '{}', and {} images have none, such as '{}'; give "
        "each pair one name, or list the pairs in train.txt and val.txt",
        strays(), first_stray(), bare.size(), folder_.images()[bare[0]].string());
  }

  /// The split that an image's folders only hint at, as eval/ does.
  [[nodiscard]] std::string hinted_split(const Sample& sample) const {
    for (const std::string& word : files_[sample.image].context) {
      if (!split_meant(word).empty()) return std::string(split_meant(word));
    }
    return "";
  }

  [[nodiscard]] Splits by_folders() const {
    Splits splits;
    for (std::size_t image = 0; image < files_.size(); ++image) {
      if (!files_[image].role.empty()) continue;
      const Sample sample = sample_of(image);
      std::string split = files_[image].split;
      for (const auto& [role, target] : sample.targets) {
        if (split.empty()) split = files_[target].split;
      }
      splits[split.empty() ? "all" : split].push_back(sample);
    }
    return splits;
  }

  /// A line has an image and its targets, or only an image's name.
  [[nodiscard]] std::vector<Sample> listed_in(const fs::path& list) const {
    std::vector<Sample> samples;
    Words columns;
    for (const std::string& line : lines_of(list)) {
      if (line.find_first_not_of(" \t,;\"") == std::string::npos || line.starts_with('#')) continue;
      const Words paths = paths_in(line);
      const auto found = [&](const std::optional<std::size_t>& file, const std::string& name) {
        if (!file)
          throw InputError("'{}' lists '{}', which is not in '{}'", list.string(), name,
                           folder_.root().string());
        return *file;
      };
      if (!paths.empty()) {
        std::vector<std::size_t> files;
        for (const std::string& path : paths) files.push_back(found(file_at(path), path));
        samples.push_back(sample_among(files, roles_in_line(line, columns)));
      } else if (samples.empty() && !input_called(line) &&
                 (line.find_first_of(",;\t") != std::string::npos || line.starts_with("sep="))) {
        columns = roles_of_columns(line);
      } else {
        samples.push_back(sample_of(found(input_called(line), line)));
      }
    }
    return samples;
  }

 private:
  [[nodiscard]] Sample sample_of(std::size_t image) const {
    const auto found = targets_.find(image);
    return found == targets_.end() ? Sample{image} : Sample{image, found->second};
  }

  // The image is the first, unless the columns' names or the files' own say that it is a target.
  [[nodiscard]] Sample sample_among(const std::vector<std::size_t>& files, Words columns) const {
    columns.resize(files.size());
    std::size_t image = std::ranges::find(columns, "") - columns.begin();
    if (image == files.size()) image = 0;
    for (std::size_t other = 1; other < files.size() && image == 0; ++other) {
      const Sample paired = sample_of(files[other]);
      if (std::ranges::count(paired.targets | std::views::values, files[0]) > 0) image = other;
    }
    Sample sample = sample_of(files[image]);
    const std::size_t last = files.size() - (image + 1 == files.size() ? 2 : 1);
    for (std::size_t column = 0; column < files.size(); ++column) {
      if (column == image) continue;
      std::string role = files_[files[column]].role;
      // A column called target may hold anything.
      if (role.empty() && columns[column] != name_of(MapKind::image)) role = columns[column];
      if (role.empty() || role == NamedFile::kUnused)
        role = column < last ? kPreviousFrames : name_of(MapKind::segmentation);
      sample.targets[role] = files[column];
    }
    return sample;
  }

  // Of the inputs with its key, the one whose path is most like its own.
  void pair(std::size_t target) {
    const NamedFile& file = files_[target];
    if (file.role.empty() || file.role == NamedFile::kUnused) return;
    std::optional<std::size_t> best;
    std::int64_t most = INT64_MIN;
    for (const std::size_t image : inputs_[file.key]) {
      const NamedFile& input = files_[image];
      if (!input.split.empty() && !file.split.empty() && input.split != file.split) continue;
      std::int64_t likeness =
          folder_.images()[image].stem() == folder_.images()[target].stem() ? 1 : 0;
      for (const std::string& word : input.context)
        likeness += std::ranges::count(file.context, word) > 0 ? 4 : -2;
      if (likeness > most) std::tie(best, most) = std::pair(image, likeness);
    }
    if (!best) {
      strays_.push_back(target);
      return;
    }
    std::size_t& taken = targets_[*best].try_emplace(file.role, target).first->second;
    if (file.rank > files_[taken].rank) taken = target;
  }

  [[nodiscard]] std::optional<std::size_t> input_called(const std::string& name) const {
    const std::optional<BoxFolder::Match> match = folder_.find(name, folder_.root());
    if (match && files_[match->image].role.empty()) return match->image;
    const auto found = inputs_.find(NamedFile::of(name + ".png", {}).key);
    if (found == inputs_.end() || found->second.empty()) return std::nullopt;
    return found->second.front();
  }

  // Lists are often written on another machine, so the longest common end decides.
  [[nodiscard]] std::optional<std::size_t> file_at(std::string path) const {
    std::ranges::replace(path, '\\', '/');
    const auto found = by_name_.find(fs::path(path).filename());
    if (found == by_name_.end()) return std::nullopt;
    path = fs::path("/" + path).lexically_normal();
    const auto common_end = [&](std::size_t file) {
      const std::string& own = folder_.images()[file].native();
      const auto end =
          std::ranges::mismatch(path | std::views::reverse, own | std::views::reverse).in1;
      return std::ranges::count(path.rbegin(), end, '/');
    };
    const std::size_t best = std::ranges::max(found->second, {}, common_end);
    // Else a mask that is missing would be replaced by its image.
    const bool folder_fits =
        common_end(best) >= std::min<std::ptrdiff_t>(2, std::ranges::count(path, '/'));
    return folder_fits ? std::optional(best) : std::nullopt;
  }

  const BoxFolder& folder_;
  std::vector<NamedFile> files_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_name_;
  std::unordered_map<std::string, std::vector<std::size_t>> inputs_;
  std::unordered_map<std::size_t, std::map<std::string, std::size_t>> targets_;
  std::vector<std::size_t> strays_;
};

// Pascal VOC has lists for its other tasks too.
std::map<std::string, fs::path> lists_in(const BoxFolder& folder) {
  std::map<std::string, fs::path> lists;
  for (const char* extension : {".txt", ".lst", ".csv"}) {
    for (const fs::path& list : folder.files(extension)) {
      const std::string name(split_named(split(list.stem().native(), "_").front()));
      const std::string holder = lower_case(list.parent_path().filename().native());
      const bool is_plain =
          !split_named(list.stem()).empty() || list.stem().native().ends_with("_list");
      if (name.empty() || !is_plain || holder == "main" || holder == "action" || holder == "layout")
        continue;
      if (holder == "segmentation" || !lists.contains(name)) lists[name] = list;
    }
  }
  return lists;
}

void add_tables(const BoxFolder& folder, const std::set<std::string>& roles, Listing& listing) {
  const Words usual = {"classes",    "class_names",  "labels",       "labelmap",
                       "class_dict", "label_colors", "label_colours"};
  for (const char* extension : {".txt", ".csv"}) {
    for (const fs::path& file : folder.files(extension)) {
      std::string role =
          std::ranges::count(usual, lower_case(file.stem().native())) > 0 ? "segmentation" : "";
      for (const std::string& own : roles) {
        if (file.stem() == own + "_classes") role = own;
      }
      if (!role.empty() && roles.contains(role) && listing.tables[role].colours.empty())
        listing.tables[role] = ClassTable::read(file);
    }
  }
}

bool is_labelled(const Sample& sample) {
  return sample.targets.size() > sample.targets.count(std::string(kPreviousFrames));
}

// A split without any target stays, to calibrate on. Returns how many have gone.
std::size_t drop_unlabelled(Splits& splits) {
  std::size_t dropped = 0;
  for (auto& [name, samples] : splits) {
    if (std::ranges::any_of(samples, is_labelled))
      dropped += std::erase_if(samples, std::not_fn(is_labelled));
  }
  return dropped;
}

// What lies beside named splits is the training data, if there is no other. Else it may be a split
// that is only hinted at.
void settle_unsplit(Splits& splits, const Pairing& pairing, const Paths& files,
                    const Sought& sought, Listing& listing) {
  if (splits.size() == 1 || !splits.contains("all")) return;
  std::vector<Sample> rest = std::move(splits.extract("all").mapped());
  if (rest.empty() || (is_labelled(rest[0]) && splits.try_emplace("train", rest).second)) return;
  if (splits.size() == 1 && splits.contains("train") && !sought.plain_splits) {
    listing.has_hinted_split = 0 < std::erase_if(rest, [&](const Sample& sample) {
                                 const std::string name = pairing.hinted_split(sample);
                                 if (name.empty() || name == "train") return false;
                                 splits[name].push_back(sample);
                                 return true;
                               });
  }
  if (rest.empty()) return;
  const std::string first = files[rest[0].image];
  listing.notes.push_back(fmt::format("{} image(s) lie in no split and are left out, such as '{}'",
                                      rest.size(), first));
  if (is_labelled(rest[0])) listing.split_error = fmt::format("'{}' lies in no split", first);
}

// A list or a folder of images may be there to score on, although the lists that we read lack one.
void doubt_lists(const BoxFolder& folder, const Pairing& pairing, Listing& listing) {
  for (const char* extension : {".txt", ".lst", ".csv"}) {
    for (const fs::path& list : folder.files(extension)) {
      const std::string_view name = split_meant(list.stem());
      if ((name == "val" || name == "test") && lists_pairs(list))
        listing.split_error = fmt::format("'{}' is not read as a split", list.string());
    }
  }
  const Splits named = pairing.by_folders();
  if (named.contains("val"))
    listing.split_error =
        fmt::format("no list has '{}'", folder.images()[named.at("val")[0].image].string());
}

SplitListing listing_of(const std::vector<Sample>& samples, const std::set<std::string>& roles,
                        const Paths& files) {
  Words images;
  std::map<std::string, Words> targets;
  for (const Sample& sample : samples) {
    images.push_back(files[sample.image]);
    for (const std::string& role : roles)
      targets[role].push_back(sample.targets.contains(role) ? files[sample.targets.at(role)] : "");
  }
  SplitListing split{.files = FileList(images)};
  for (const auto& [role, paths] : targets) {
    if (std::ranges::count(paths, "") < std::ssize(paths)) split.maps[role] = FileList(paths);
  }
  return split;
}

// As ImageSets/Segmentation/val.txt, a list may lie below what it lists.
fs::path folder_of_list(const fs::path& list) {
  fs::path folder = plain_path(list).parent_path();
  for (const char* inner : {"segmentation", "imagesets", "list", "lists", "splits"}) {
    if (lower_case(folder.filename().native()) == inner && list_images(folder).empty())
      folder = folder.parent_path();
  }
  return folder;
}

}  // namespace

bool is_list_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable) &&
         std::ranges::count(Words{".txt", ".lst", ".csv"}, lower_case(path.extension().native())) >
             0;
}

Listing list_maps(const fs::path& root, const Sought& sought) {
  const BoxFolder folder(is_list_file(root) ? folder_of_list(root) : root);
  const Pairing pairing(folder, sought.heads);
  const auto lists =
      is_list_file(root) ? std::map<std::string, fs::path>{{"all", root}} : lists_in(folder);
  // The lists of another task's data are none of our business.
  if (!is_list_file(root) && !pairing.has_pairs() &&
      std::ranges::none_of(lists | std::views::values, lists_pairs))
    return {.label_error = pairing.mismatch()};
  Splits splits = lists.empty() ? pairing.by_folders() : Splits{};
  for (const auto& [name, list] : lists) splits[name] = pairing.listed_in(list);

  Listing listing{.label_error = lists.empty() ? pairing.mismatch() : ""};
  std::set<std::string> roles;
  const std::size_t bare = drop_unlabelled(splits);
  for (const auto& [name, samples] : splits) {
    for (const Sample& sample : samples) {
      for (const auto& [role, target] : sample.targets) roles.insert(role);
    }
  }
  if (!lists.empty() &&
      std::ranges::all_of(splits, [](const auto& split) { return split.second.empty(); }))
    throw InputError("'{}' lists no images", lists.begin()->second.string());
  if (roles.empty() && !is_list_file(root)) return {};
  settle_unsplit(splits, pairing, folder.images(), sought, listing);
  if (lists.size() == 1 && lists.contains("train")) doubt_lists(folder, pairing, listing);
  for (const auto& [name, samples] : splits) {
    if (!samples.empty()) listing.splits[name] = listing_of(samples, roles, folder.images());
  }
  if (bare > 0)
    listing.notes.push_back(fmt::format("{} image(s) have no target and are left out", bare));
  if (pairing.strays() > 0 && lists.empty()) {
    listing.warnings.push_back(fmt::format("{} target(s) belong to no image, such as '{}'",
                                           pairing.strays(), pairing.first_stray()));
  }
  add_tables(folder, roles, listing);
  return listing;
}

}  // namespace bitflock
