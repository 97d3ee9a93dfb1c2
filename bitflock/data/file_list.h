#pragma once

#include <memory>
#include <string>
#include <vector>

namespace bitflock {

/// Paths, in little more memory than their text. Copies share it, so a dataset's size barely shows.
class FileList {
 public:
  FileList() = default;
  explicit FileList(const std::vector<std::string>& paths);

  [[nodiscard]] std::size_t size() const { return stored_ ? stored_->starts.size() - 1 : 0; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] std::string operator[](std::size_t index) const;

 private:
  struct Stored {
    std::string prefix;  // of all
    std::string rests;
    std::vector<std::size_t> starts;  // of each rest, and of the end
  };
  std::shared_ptr<const Stored> stored_;
};

}  // namespace bitflock
