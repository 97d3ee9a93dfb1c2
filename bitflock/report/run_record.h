#pragma once

#include "bitflock/run/recipe.h"

namespace bitflock {

/// What a run's folder says of it, finished or not. Files that it lacks are empty objects.
struct RunRecord {
  fs::path folder;
  std::string name;
  Json summary;
  Json provenance;
  Json findings;
  std::vector<Json> steps;
  std::string recipe_text;
  Recipe recipe;
  Names skipped;

  /// A `summary` takes the place of the folder's.
  static RunRecord read(const fs::path& folder, const Json& summary = {});
  /// A sweep stands for those of its runs that have begun. Names are as short as tells them apart.
  static std::vector<RunRecord> all_in(const Names& folders);

  /// Those of a recipe, or the one of a command.
  [[nodiscard]] Json stages() const { return summary.value("stages", Json::array({summary})); }
};

}  // namespace bitflock
