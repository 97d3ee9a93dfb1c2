#pragma once

#include "bitflock/stages/context.h"

namespace bitflock {

/// The work of a stage. Its constructor reads the final settings into typed options, and refuses
/// what cannot work.
class Stage {
 public:
  virtual ~Stage() = default;

  /// The working graph of its result.
  virtual Graph make(StageJournal& journal) = 0;
  /// Null if it trains nothing.
  [[nodiscard]] virtual const Training* training() const { return nullptr; }
  /// How often, at most, it does the work that a dry run does once.
  [[nodiscard]] virtual std::int64_t repeats() const { return 1; }
  /// Once it is made: the float model whose layers compare with those of a compressed result.
  [[nodiscard]] virtual std::optional<Graph> float_twin() const { return std::nullopt; }
};

/// A setting that a stage's time grows with. A dry run lowers it, and scales up what it has timed.
struct Effort {
  const char* key;
  std::int64_t brief;  // 0 for a count of images, of which it takes one batch
  Names activities;    // none if it counts steps before those of `train.steps`
};

struct StageRow {
  std::string_view name;
  Role role;
  /// Checks the input, holds out images, and fills the last open settings.
  void (*resolve)(StageContext&);
  /// Null for a stage that only scores. Any other is a command too.
  std::unique_ptr<Stage> (*plan)(const StageContext&) = nullptr;
  bool quantizes = false;
  bool searches = false;  // it writes its best file so far, and the recipe of that
  std::vector<Effort> efforts;
  const char* topics = "";  // of the settings that it reads, as `SettingUse` has them
  const char* help = "";
  const char* example = "";
  UsualSettings usual;

  [[nodiscard]] bool makes_model() const { return plan != nullptr; }
};

template <class Kind>
std::unique_ptr<Stage> plan_as(const StageContext& context) {
  return std::make_unique<Kind>(context);
}

std::span<const StageRow> all_stages();
/// Null if there is none.
const StageRow* find_stage(std::string_view name);
const StageRow& stage_named(std::string_view name);

}  // namespace bitflock
