#include "bitflock/data/file_list.h"

#include <algorithm>

namespace bitflock {

FileList::FileList(const std::vector<std::string>& paths) {
  if (paths.empty()) return;
  Stored stored{.prefix = paths.front(), .starts = {0}};
  std::size_t length = 0;
  for (const std::string& path : paths) {
    stored.prefix.erase(std::ranges::mismatch(stored.prefix, path).in1, stored.prefix.end());
    length += path.size();
  }
  stored.rests.reserve(length - paths.size() * stored.prefix.size());
  stored.starts.reserve(paths.size() + 1);
  for (const std::string& path : paths)
    stored.starts.push_back(stored.rests.append(path, stored.prefix.size()).size());
  stored_ = std::make_shared<const Stored>(std::move(stored));
}

std::string FileList::operator[](std::size_t index) const {
  const std::size_t start = stored_->starts[index];
  return stored_->prefix + stored_->rests.substr(start, stored_->starts[index + 1] - start);
}

}  // namespace bitflock
