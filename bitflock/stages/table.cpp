#include <fmt/ranges.h>

#include <array>
#include <ranges>

#include "bitflock/stages/stage.h"

namespace bitflock {

// NOLINTNEXTLINE(readability-redundant-declaration): only in a unity build
StageRow calibrate_row(), codebook_row(), compress_row(), prune_row(), qat_row(), train_row();

std::span<const StageRow> all_stages() {
  static const std::array rows = {train_row(),
                                  calibrate_row(),
                                  qat_row(),
                                  codebook_row(),
                                  prune_row(),
                                  compress_row(),
                                  StageRow{"eval", {.scores = true}, [](StageContext& context) {
                                             context.work.require_images_to_score();
                                           }}};
  return rows;
}

const StageRow* find_stage(std::string_view name) {
  const auto found = std::ranges::find(all_stages(), name, &StageRow::name);
  return found == all_stages().end() ? nullptr : &*found;
}

const StageRow& stage_named(std::string_view name) {
  if (const StageRow* row = find_stage(name)) return *row;
  throw InputError("unknown stage '{}'; the stages are {}", name,
                   fmt::join(all_stages() | std::views::transform(&StageRow::name), ", "));
}

}  // namespace bitflock
