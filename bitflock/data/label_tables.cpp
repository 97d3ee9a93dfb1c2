
#include <unordered_map>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/class_folders.h"
#include "bitflock/data/class_names.h"
#include "bitflock/data/label_columns.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

bool lacks_classes(const SplitListing& split) {
  return !split.files.empty() &&
         (split.labels.empty() || split.labels.front() == split.labels.back());
}

// Tables often give an image without its extension, or with that of its original.
std::string without_extension(std::string path) {
  std::ranges::replace(path, '\\', '/');
  return composed(has_image_extension(path) ? path.substr(0, path.rfind('.')) : path);
}

// Of a path, from its so-manieth part before the end.
std::string end_of(const std::string& path, int parts) {
  std::size_t start = path.size();
  for (; parts > 0; --parts) {
    start = start == 0 ? std::string::npos : path.rfind('/', start - 1);
    if (start == std::string::npos) return path;
  }
  return path.substr(start + 1);
}

// Those in the folders from a split's images up to the root, and beside a root that is a split.
std::set<fs::path> tables_near(const fs::path& root, const Listing& listing) {
  if (!fs::is_directory(root)) return {root};
  std::set<fs::path> folders;
  for (const auto& [name, split] : listing.splits) {
    if (!lacks_classes(split)) continue;
    fs::path folder = *folders.insert(root).first;
    for (const fs::path& part : fs::path(split.files[0]).lexically_relative(root).parent_path())
      folders.insert(folder /= part);
  }
  const std::string own = fs::canonical(root).filename();
  if (!folders.empty() && (!split_meant(own).empty() || lower_case(own) == "images"))
    folders.insert(fs::canonical(root).parent_path());
  std::set<fs::path> tables;
  for (const fs::path& folder : folders) {
    std::error_code unreadable;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
      const std::string name = lower_case(entry.path().filename().native());
      const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
      if ((name.ends_with(".csv") || name.ends_with(".tsv") || name.ends_with(".txt")) &&
          !name.starts_with('.') && name != "classes.txt" && !has("submission") &&
          !has("predict") && entry.is_regular_file(unreadable))
        tables.insert(entry.path());
    }
  }
  return tables;
}

class Labeller {
 public:
  Labeller(const fs::path& root, const Listing& listing)
      : listing_(listing),
        own_split_(split_meant(fs::canonical(root).filename())),
        classes_(listing.classes.begin(), listing.classes.end()) {
    for (const auto& [name, split] : listing.splits) {
      if (!lacks_classes(split)) classes_.insert(split.folders.begin(), split.folders.end());
      for (std::size_t i = 0; i < split.files.size(); ++i) {
        const std::string path = without_extension(split.files[i]);
        for (const std::string& key : std::set{end_of(path, 1), end_of(path, 2)})
          by_end_[key].push_back(pictures_.size());
        pictures_.push_back({.home = name, .index = i, .split = name});
      }
    }
  }

  void read(const fs::path& file) {
    if (by_end_.contains(file.stem())) return;  // an image's own caption or boxes
    std::string split(split_meant(file.stem()));
    if (split.empty() && !listing_.splits.contains("all") &&
        listing_.splits.contains(std::string(split_meant(file.parent_path().filename()))))
      split = split_meant(file.parent_path().filename());
    const auto is_image = [&](const std::string& cell) { return find(cell, split).has_value(); };
    for (const LabelRow& row : read_label_rows(file, is_image, pictures_.size(), classes_)) {
      const std::string& meant = row.split.empty() ? split : row.split;
      const std::optional<std::size_t> found = find(row.image, meant);
      if (!found || !lacks_classes(listing_.splits.at(pictures_[*found].home))) continue;
      Picture& picture = pictures_[*found];
      if (!meant.empty() && own_split_.empty() && !listing_.splits.contains(meant))
        picture.split = meant;
      if (row.label.empty()) continue;
      const std::string label = spelled_once(row.label);
      if (!picture.label.empty() && picture.label != label)
        refuse_label(file, row.line,
                     fmt::format("'{}' has the labels '{}' and '{}', but an image takes one",
                                 row.image, picture.label, row.label));
      picture.label = label;
      tables_[picture.split] = file;
    }
  }

  [[nodiscard]] Listing labelled() const {
    if (tables_.empty()) return listing_;
    Listing result = listing_;
    std::erase_if(result.splits, [](const auto& split) { return lacks_classes(split.second); });
    std::map<std::string, Words> files;
    std::map<std::string, Words> labels;
    Words bare;
    std::size_t count = 0;
    for (const Picture& picture : pictures_) {
      if (!lacks_classes(listing_.splits.at(picture.home))) continue;
      const bool needs_label = tables_.contains(picture.split) || picture.split == "all";
      (needs_label && picture.label.empty() ? bare : files[picture.split])
          .push_back(path_of(picture));
      if (!picture.label.empty()) labels[picture.split].push_back(picture.label);
      count += needs_label ? 1 : 0;
    }
    if (10 * bare.size() > count)
      throw InputError("'{}' has no label for {} of {} images, such as '{}'",
                       tables_.begin()->second, bare.size(), count, bare[0]);
    if (!bare.empty())
      result.notes.push_back(fmt::format("{} image(s) have no label and are left out, such as '{}'",
                                         bare.size(), bare[0]));
    const bool numbered = are_numbers();
    for (const auto& [name, paths] : files) {
      SplitListing& split = result.splits[name] = {.files = FileList(paths)};
      if (tables_.contains(name)) split.table = tables_.at(name);
      set_labels(split, labels[name], numbered);
    }
    if (auto& splits = result.splits; splits.contains("all") && splits.size() > 1) {
      const SplitListing rest = splits.extract("all").mapped();
      if (!splits.try_emplace("train", rest).second)
        throw InputError("'{}' puts '{}' in no split", rest.table, rest.files[0]);
    } else if (listing_.splits.contains("all") && splits.size() == 1) {
      splits = {{"all", SplitListing(splits.begin()->second)}};
    }
    return result;
  }

 private:
  struct Picture {
    std::string home;  // its split in the listing
    std::size_t index;
    std::string split;
    std::string label;
  };

  [[nodiscard]] std::string path_of(const Picture& picture) const {
    return listing_.splits.at(picture.home).files[picture.index];
  }

  // `Cat` is the `cat` of another row, but letters are classes in either case.
  std::string spelled_once(const std::string& label) {
    if (label.size() == 1 || classes_.contains(label)) return label;
    return spellings_.try_emplace(folded_name(label), label).first->second;
  }

  // Splits often number their images alike. A table that names none is for the training images.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& cell,
                                                const std::string& split) const {
    if (!split.empty() && !own_split_.empty() && listing_.splits.contains("all") &&
        split != own_split_)
      return std::nullopt;
    const std::string path = without_extension(cell);
    for (const int parts : {2, 1}) {
      const auto found = by_end_.find(end_of(path, parts));
      if (found == by_end_.end()) continue;
      std::optional<std::size_t> best;
      for (const std::size_t number : found->second) {
        const std::string& home = pictures_[number].home;
        if (listing_.splits.contains(split) && home != split) continue;
        if (!best || home == "train") best = number;
        if (listing_.splits.contains(split) || home == "train" || home == "all") break;
      }
      if (best) return best;
    }
    return std::nullopt;
  }

  // Numbers are places in the order of the classes, unless the classes are called by them.
  [[nodiscard]] bool are_numbers() const {
    constexpr std::int64_t kMostClasses = 100000;
    bool all_known = true;
    for (const Picture& picture : pictures_) {
      if (picture.label.empty()) continue;
      const std::int64_t number = whole_number_in(picture.label).value_or(-1);
      if (number < 0 || number >= kMostClasses) return false;
      all_known &= classes_.contains(picture.label);
    }
    return !all_known;
  }

  static void set_labels(SplitListing& split, const Words& labels, bool numbered) {
    const std::set<std::string> names(labels.begin(), labels.end());
    if (!numbered) split.folders.assign(names.begin(), names.end());
    for (const std::string& label : labels) {
      split.labels.push_back(numbered ? whole_number_in(label).value_or(0)
                                      : std::ranges::lower_bound(split.folders, label) -
                                            split.folders.begin());
    }
  }

  const Listing& listing_;
  std::string own_split_;  // if the root is one
  std::set<std::string> classes_;
  std::map<std::string, std::string> spellings_;  // the first of each label
  std::vector<Picture> pictures_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_end_;
  std::map<std::string, std::string> tables_;  // by the split that they label
};

}  // namespace

void read_label_tables(const fs::path& root, Listing& listing) {
  const std::set<fs::path> tables = tables_near(root, listing);
  if (tables.empty()) return;
  try {
    Labeller labeller(root, listing);
    for (const fs::path& table : tables) labeller.read(table);
    listing = labeller.labelled();
  } catch (const InputError& error) {
    listing.label_error = error.what();
  }
}

}  // namespace bitflock
