#include "bitflock/run/recipe.h"

#include <fmt/ranges.h>

#include <ranges>

#include "bitflock/base/replacing.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {

std::vector<std::string> Recipe::stage_names() const {
  std::vector<std::string> names;
  for (const Stage& stage : stages) names.push_back(stage.name);
  return names;
}

bool Recipe::is_final(std::size_t stage) const {
  return std::ranges::all_of(stages | std::views::drop(stage + 1), [](const Stage& later) {
    return !stage_named(later.name).makes_model();
  });
}

std::vector<std::string> Recipe::inputs() const {
  std::vector<std::string> paths = bases;
  for (const Stage& stage : stages) {
    std::ranges::copy(inputs_of({.model = model, .data = data, .settings = stage.settings}),
                      std::back_inserter(paths));
  }
  return paths;
}

Facts Recipe::fixed_facts() const {
  Facts facts;
  facts.add("the list of stages", fmt::format("[{}]", fmt::join(stage_names(), ", ")));
  facts.add("the model", model.starts_with(kZooPrefix) ? model : "a file");
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const std::string where = stages.size() > 1 ? fmt::format(" of stage {}", i + 1) : "";
    for (const SettingSpec& spec : setting_specs()) {
      // The data's fingerprint shows whether the same images are left out.
      if (spec.changes_result && spec.key != "data.on_error")
        facts.add(fmt::format("{}{}", spec.key, where), stages[i].settings.comparable(spec.key));
    }
  }
  return facts;
}

bool Recipe::skips_damaged() const {
  return std::ranges::any_of(
      stages, [](const Stage& stage) { return stage.settings.text("data.on_error") == "skip"; });
}

}  // namespace bitflock
