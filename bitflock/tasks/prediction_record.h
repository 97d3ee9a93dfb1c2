#pragma once

#include <map>
#include <set>

#include "bitflock/base/files.h"

namespace bitflock {

/// What `predict` has written into a folder: a hidden file with a digest of each name and content.
class PredictionRecord {
 public:
  /// In a folder without that file, it holds what can be established from predictions.json.
  explicit PredictionRecord(fs::path folder);

  /// Whether the file with this name in the folder is as `predict` left it.
  [[nodiscard]] bool has(const std::string& name) const;
  void add(const std::string& name, const std::string& content_digest);
  void save() const;

 private:
  void infer();

  fs::path folder_;
  std::set<std::string> entries_;
  std::string unsaved_;
};

// What is written for an image whose name is `stem`, by its kind.
std::map<std::string, std::string> box_files(const std::string& stem, const fs::path& image);
std::map<std::string, std::string> codec_files(const std::string& stem);

}  // namespace bitflock
