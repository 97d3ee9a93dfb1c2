#include "bitflock/data/class_folders.h"

#include <array>
#include <cctype>
#include <set>

#include "bitflock/base/text.h"
#include "bitflock/data/array_file.h"
#include "bitflock/data/idx.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

constexpr std::array kUnreadFormats = {".ppm", ".pgm", ".pbm", ".pnm", ".dcm", ".jp2", ".jxl",
                                       ".exr", ".tga", ".dng", ".cr2", ".nef", ".psd", ".svg"};

std::string name_of(const std::string& path) { return fs::path(path).filename(); }

void add_unread(const FolderEntries& entries, Words& unread) {
  std::ranges::copy_if(entries.others, std::back_inserter(unread), [](const fs::path& file) {
    return std::ranges::count(kUnreadFormats, lower_case(file.extension().native())) > 0;
  });
}

void add_samples(const fs::path& folder, IsSample is_sample, std::set<fs::path>& above,
                 Words& samples, Words& unread) {
  const FolderEntries entries = entries_of(folder, is_sample);
  const auto [place, is_new] = above.insert(fs::canonical(folder));
  if (!is_new) return;  // a link back to a folder that contains it
  samples.insert(samples.end(), entries.samples.begin(), entries.samples.end());
  add_unread(entries, unread);
  for (const std::string& inner : entries.folders)
    add_samples(inner, is_sample, above, samples, unread);
  above.erase(place);
}

// People put their runs beside the classes, and a run must not change the data that it resumes on.
bool holds_runs(const fs::path& folder) {
  std::error_code unreadable;
  return std::ranges::any_of(
      fs::recursive_directory_iterator(folder, unreadable),
      [](const fs::directory_entry& entry) { return entry.path().filename() == kRunLockFile; });
}

// Other than what we wrote. It stops at the first, and soon in a circle of links.
bool holds_samples(const fs::path& folder, IsSample is_sample, int depth = 6) {
  std::error_code unreadable;
  if (depth == 0 || fs::exists(folder / kRunLockFile, unreadable) ||
      fs::directory_iterator(folder, unreadable) == fs::directory_iterator())
    return false;
  const FolderEntries entries = entries_of(folder, is_sample);
  return (!entries.samples.empty() && !fs::exists(folder / kPredictionsFile, unreadable)) ||
         std::ranges::any_of(entries.folders, [&](const std::string& inner) {
           return holds_samples(inner, is_sample, depth - 1);
         });
}

bool has_class_folders(const SplitListing& split) {
  return !split.labels.empty() && split.labels.front() != split.labels.back();
}

class Lister {
 public:
  explicit Lister(bool arrays)
      : is_sample_(arrays ? has_array_extension : is_image_file), listing_{.arrays = arrays} {}

  Listing list(const fs::path& root, const Sought& sought) && {
    const FolderEntries entries = entries_of(root, is_sample_);
    add_named_splits(entries, sought);
    if (listing_.splits.empty()) add_idx_splits(entries.others);
    if (listing_.splits.empty()) {
      unread_.clear();
      if (SplitListing all = list_split(root); !all.files.empty())
        listing_.splits["all"] = std::move(all);
    }
    if (!unread_.empty()) {
      listing_.notes.push_back(
          fmt::format("{} picture(s) in a format that cannot be read are left out, such as '{}'",
                      unread_.size(), unread_[0]));
    }
    return std::move(listing_);
  }

 private:
  SplitListing list_split(const fs::path& folder) {
    const FolderEntries entries = entries_of(folder, is_sample_);
    const FolderEntries inner =
        entries.folders.size() == 1 ? entries_of(entries.folders[0], is_sample_) : FolderEntries{};
    // An archive is often unpacked into a folder of its own name.
    if (entries.samples.empty() && inner.samples.empty() && inner.folders.size() > 1 &&
        name_of(entries.folders[0]) == folder.filename())
      return list_split(entries.folders[0]);
    add_unread(entries, unread_);
    SplitListing split{.inner_folders = inner.folders};
    Words files;
    for (const std::string& class_folder : entries.folders) {
      Words images = list_samples(class_folder, is_sample_, unread_);
      if (images.empty() && holds_runs(class_folder)) continue;
      for (std::string& image : images) {
        files.push_back(std::move(image));
        split.labels.push_back(std::ssize(split.folders));
      }
      split.folders.push_back(name_of(class_folder));
    }
    split.files = FileList(files);
    if (entries.samples.empty()) return split;
    if (!has_class_folders(split) || entries.samples.size() >= split.files.size()) {
      Words counted;
      return {.files = FileList(list_samples(folder, is_sample_, counted)),
              .inner_folders = has_class_folders(split) ? entries.folders : Words{}};
    }
    listing_.notes.push_back(
        fmt::format("{} image(s) in '{}' lie in no class folder and are left out",
                    entries.samples.size(), folder.string()));
    return split;
  }

  // A file of arrays may be a split too.
  [[nodiscard]] static std::string title_of(const fs::path& place) {
    return fs::is_directory(place) ? place.filename() : place.stem();
  }
  [[nodiscard]] bool has_samples(const std::string& place) const {
    return !fs::is_directory(place) || holds_samples(place, is_sample_);
  }

  bool add_split(const std::string& name, const std::string& place) {
    if (name.empty() || listing_.splits.contains(name)) return false;
    SplitListing split =
        fs::is_directory(place) ? list_split(place) : SplitListing{.files = FileList({place})};
    if (split.files.empty()) return false;
    listing_.splits[name] = std::move(split);
    return true;
  }

  void add_named_splits(const FolderEntries& entries, const Sought& sought) {
    Words places = entries.folders;
    if (listing_.arrays)
      places.insert(places.end(), entries.samples.begin(), entries.samples.end());
    if (std::ranges::all_of(places, [](auto& any) { return split_meant(title_of(any)).empty(); }))
      return;
    std::map<std::string, Words> rest;  // by the split that their names hint at
    for (const std::string& place : places) {
      if (!add_split(std::string(split_named(title_of(place))), place) && has_samples(place))
        rest[std::string(split_meant(title_of(place)))].push_back(place);
    }
    const std::size_t others = rest[""].size();
    auto& splits = listing_.splits;
    if (is_one_of_the_classes(rest)) {
      splits.clear();
      return;
    }
    const auto hinted = [&](const char* name) { return splits.count(name) + rest[name].size(); };
    const std::size_t scored = hinted("val") + hinted("test");
    if (splits.empty() &&
        (hinted("train") == 0 || scored == 0 || others >= hinted("train") + scored))
      return;
    const bool has_plain_train = splits.contains("train");
    if (!has_plain_train || !sought.plain_splits) add_hinted_splits(rest);
    listing_.has_hinted_split &= has_plain_train;
    leave_out(rest);
    if (!splits.empty() && !listing_.arrays && !entries.samples.empty())
      listing_.notes.push_back(
          fmt::format("{} image(s) lie in no split and are left out, such as '{}'",
                      entries.samples.size(), entries.samples[0]));
  }

  // A train may be a class, and so may what is valid.
  bool is_one_of_the_classes(std::map<std::string, Words>& rest) const {
    const auto& splits = listing_.splits;
    if (splits.size() != 1 || !splits.begin()->second.labels.empty() || listing_.arrays)
      return false;
    const Words& others = rest[""];
    if (others.size() == 1) return lower_case(name_of(others[0])) == "invalid";
    return others.size() > rest["train"].size() + rest["val"].size() + rest["test"].size();
  }

  // Of several for one split, none is taken.
  void add_hinted_splits(std::map<std::string, Words>& rest) {
    if (listing_.splits.empty() && rest["train"].size() > 1) return;
    // What has been scored on test/ stays so.
    const bool has_scored = listing_.splits.contains("val") || listing_.splits.contains("test");
    for (auto& [name, places] : rest) {
      if (places.size() != 1 || (has_scored && name != "train") || !add_split(name, places[0]))
        continue;
      places.clear();
      listing_.has_hinted_split = true;
    }
  }

  void leave_out(const std::map<std::string, Words>& rest) {
    for (const auto& [name, places] : rest) {
      for (const std::string& place : places) {
        if (!listing_.splits.empty())
          listing_.notes.push_back(fmt::format("'{}' is no split, and is left out", place));
        // Others beside train/ may be the one to score on, but for more training images.
        if (name != "train")
          listing_.split_error = fmt::format("'{}' is not clearly a split to score on", place);
      }
    }
  }

  void add_idx_splits(const Words& files) {
    for (const std::string& file : files) {
      // Such as train-images-idx3-ubyte.gz, t10k-images.idx3-ubyte or
      // emnist-digits-test-images-idx3-ubyte.
      std::string name = name_of(file);
      if (name.ends_with(".gz")) name.resize(name.size() - 3);
      const Words words = split(name, "-_.");
      if (words.size() < 4 || !name.ends_with("idx3-ubyte") || words[words.size() - 3] != "images")
        continue;
      const std::string split_name(split_named(words[words.size() - 4]));
      // Sorted, a plain file comes before its gzipped twin.
      if (split_name.empty() || listing_.splits.contains(split_name)) continue;
      SplitListing& found = listing_.splits[split_name] = {.idx_file = file};
      name[name.rfind('3')] = '1';
      name.replace(name.rfind("images"), std::string_view("images").size(), "labels");
      const fs::path labels = fs::path(file).replace_filename(name);
      for (const fs::path& candidate : {labels, fs::path(labels.string() + ".gz")}) {
        if (found.labels.empty() && fs::exists(candidate))
          found.labels = read_idx_labels(candidate);
      }
    }
  }

  IsSample is_sample_;
  Listing listing_;
  Words unread_;
};

// Its runs of letters in lower case. A capital after a small letter begins one.
Words words_in(const std::string& name) {
  Words words(1);
  unsigned char before = 0;
  for (const unsigned char letter : name) {
    if (std::isalpha(letter) == 0 || (std::isupper(letter) != 0 && std::islower(before) != 0))
      words.emplace_back();
    if (std::isalpha(letter) != 0) words.back() += static_cast<char>(std::tolower(letter));
    before = letter;
  }
  return words;
}

}  // namespace

std::vector<std::string> list_samples(const fs::path& folder, IsSample is_sample, Words& unread) {
  Words samples;
  std::set<fs::path> above;
  add_samples(folder, is_sample, above, samples, unread);
  return samples;
}

std::string_view split_meant(const std::string& name) {
  std::string_view meant = split_named(name);
  for (std::string word : words_in(name)) {
    for (const std::string_view ending : {"set", "data"}) {
      if (word.ends_with(ending)) word.erase(word.size() - ending.size());
    }
    const bool scores = word == "eval" || word == "evaluation" || word == "dev";
    const std::string_view split = scores ? "val" : split_named(word);
    if (!split.empty() && !meant.empty() && split != meant) return "";
    if (!split.empty()) meant = split;
  }
  return meant;
}

fs::path folder_of_splits(const fs::path& root) {
  const FolderEntries entries = entries_of(root, is_image_file);
  if (!entries.samples.empty()) return root;
  fs::path only;
  for (const std::string& folder : entries.folders) {
    if (!split_named(name_of(folder)).empty()) return root;
    if (!holds_samples(folder, is_image_file)) continue;
    if (!only.empty()) return root;
    only = folder;
  }
  if (only.empty()) return root;
  std::set<std::string_view> splits;
  for (const std::string& folder : entries_of(only, is_image_file).folders)
    splits.insert(split_meant(name_of(folder)));
  return splits.contains("train") && (splits.contains("val") || splits.contains("test")) ? only
                                                                                         : root;
}

Listing list_class_folders(const fs::path& root, bool arrays, const Sought& sought) {
  return Lister(arrays).list(root, sought);
}

void doubt_missing_split(const fs::path& root, Listing& listing) {
  const auto& splits = listing.splits;
  if (!splits.contains("train") || !fs::is_directory(root)) return;
  for (const std::string& folder : entries_of(root, has_image_extension).folders) {
    const std::string name(split_named(name_of(folder)));
    if (name.empty() || splits.contains(name) || holds_samples(folder, is_image_file)) continue;
    listing.split_error = fmt::format("'{}' holds nothing that can be read", folder);
    listing.notes.push_back(listing.split_error);
  }
}

}  // namespace bitflock
