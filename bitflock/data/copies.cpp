#include "bitflock/data/copies.h"

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "bitflock/base/digest.h"

namespace bitflock {
namespace {

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// A damaged or lost file is named when its turn comes to be decoded.
std::uint64_t size_or_zero(const std::string& path) {
  std::error_code unreadable;
  const std::uint64_t size = fs::file_size(path, unreadable);
  return unreadable ? 0 : size;
}

// Files of a fixed size, such as BMP, are told apart without reading them whole.
std::string digest_of_middle(const std::string& path, std::uint64_t size) {
  const std::uint64_t length = std::min<std::uint64_t>(size, 4096);
  return digest(read_file_part(path, "image", (size - length) / 2, length));
}

class Finder {
 public:
  explicit Finder(const FileList& files) : files_(files) {
    for (std::size_t i = 0; i < files.size(); ++i) {
      if (const std::uint64_t size = size_or_zero(files[i]); size > 0) unread_[size].push_back(i);
    }
  }

  [[nodiscard]] bool has_size(std::uint64_t size) const { return unread_.contains(size); }

  /// Returns whether any file is a copy of this one.
  bool compare(const std::string& original, std::uint64_t size) {
    for (const std::size_t file : std::exchange(unread_[size], {}))
      by_middle_[digest_of_middle(files_[file], size)].push_back(file);
    const auto alike = by_middle_.find(digest_of_middle(original, size));
    if (alike == by_middle_.end()) return false;
    for (const std::size_t file : std::exchange(alike->second, {}))
      by_content_[digest_of_file(files_[file], "image")].push_back(file);
    const auto same = by_content_.find(digest_of_file(original, "image"));
    if (same == by_content_.end()) return false;
    for (const std::size_t file : std::exchange(same->second, {})) copies.emplace(file, original);
    return true;
  }

  std::map<std::size_t, std::string> copies;

 private:
  const FileList& files_;
  std::unordered_map<std::uint64_t, std::vector<std::size_t>> unread_;  // by size
  std::unordered_map<std::string, std::vector<std::size_t>> by_middle_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_content_;
};

}  // namespace

std::map<std::size_t, std::string> find_copies(const FileList& files, const FileList& originals,
                                               ReadingBudget budget) {
  Finder finder(files);
  std::unordered_set<std::string> names;
  for (std::size_t i = 0; i < files.size(); ++i) names.insert(file_name_of(files[i]));
  std::vector<std::pair<std::size_t, std::uint64_t>> renamed;
  for (std::size_t i = 0; i < originals.size(); ++i) {
    const std::uint64_t size = size_or_zero(originals[i]);
    if (!finder.has_size(size)) continue;
    if (names.contains(file_name_of(originals[i]))) {
      finder.compare(originals[i], size);
    } else {
      renamed.emplace_back(i, size);
    }
  }
  const std::size_t stride = 1 + renamed.size() / budget.files;
  bool found = false;
  for (std::size_t start = 0; start < stride && (start == 0 || found); ++start) {
    for (std::size_t i = start; i < renamed.size(); i += stride)
      found |= finder.compare(originals[renamed[i].first], renamed[i].second);
  }
  return finder.copies;
}

}  // namespace bitflock
