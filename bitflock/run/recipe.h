#pragma once

#include "bitflock/stages/stage.h"

namespace bitflock {

/// All that decides a run's result: its inputs, and its stages with their settings.
struct Recipe {
  static constexpr int kFormat = 1;

  using Stage = StageChoice;

  std::string model;
  std::string data;
  std::vector<Stage> stages;
  std::vector<std::string> bases;  // the files that it extends

  /// The bytes of a recipe file, which may not be large.
  static std::string read(const fs::path& path);
  /// `path` is where the bytes came from; relative paths in them start at its folder. The model,
  /// data and settings of the `command` override the file's.
  /// `read_base` gives the bytes of a recipe that it extends.
  static Recipe parse(const std::string& bytes, const fs::path& path, const Job& command,
                      const std::function<std::string(const fs::path&)>& read_base = read);

  /// As a file that holds every setting, and full paths.
  [[nodiscard]] std::string text() const;

  [[nodiscard]] std::vector<std::string> stage_names() const;
  /// Whether no later stage goes on from this one's result. One that only scores it does not count.
  [[nodiscard]] bool is_final(std::size_t stage) const;
  /// The files and folders that it is made from.
  [[nodiscard]] std::vector<std::string> inputs() const;
  /// What a resumed run may not change. It may begin to skip damaged images.
  [[nodiscard]] Facts fixed_facts() const;
  [[nodiscard]] bool skips_damaged() const;
};

}  // namespace bitflock
