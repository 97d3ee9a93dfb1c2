#include "bitflock/commands/unused_settings.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"
#include "bitflock/commands/commands.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(split(words, " "), word) > 0;
}

bool reads(std::string_view command, const SettingUse& use) {
  return use.topic.empty() || std::ranges::any_of(split(use.topic, " "), [&](const auto& topic) {
           return is_among(topic, command_named(command).topics);
         });
}

bool has_what_it_needs(const Settings& settings, const SettingUse& use) {
  if (!settings.has(use.needs)) return false;
  return std::ranges::any_of(split(settings.spelled(use.needs), "[,]"),
                             [&](const std::string& value) { return is_among(value, use.values); });
}

}  // namespace

void require_read(const Settings::Changes& given, std::span<const Recipe::Stage> stages,
                  const std::string& model) {
  for (const auto& entry : given) {
    const std::string& key = entry.first;
    if (key.starts_with("zoo.") && !model.empty() && !model.starts_with(kZooPrefix))
      throw InputError("{} has no effect on '{}', only on a model zoo:NAME; leave it out", key,
                       model);
    const SettingUse use = SettingUse::of(key);
    if (std::ranges::any_of(stages, [&](const auto& stage) { return reads(stage.name, use); }))
      continue;
    Names readers;
    for (const Command& command : all_commands()) {
      if (reads(command.name, use)) readers.emplace_back(command.name);
    }
    throw InputError("{} has no effect in {}, and is used only by {}; leave it out", key,
                     stages.size() == 1 ? stages.front().name : "any stage of this run",
                     fmt::join(readers, ", "));
  }
}

void require_effective(const Settings::Changes& given, std::span<const Recipe::Stage> stages) {
  for (const auto& entry : given) {
    const SettingUse use = SettingUse::of(entry.first);
    const auto has_effect = [&](const Recipe::Stage& stage) {
      return reads(stage.name, use) && has_what_it_needs(stage.settings, use);
    };
    if (use.needs.empty() || std::ranges::any_of(stages, has_effect)) continue;
    const std::string value = split(use.values, " ").front();
    if (use.needs == "task")
      throw InputError("{} has no effect, since it is for task {} and this is {}; leave it out",
                       entry.first, value, stages.front().settings.text("task"));
    throw InputError("{} has no effect unless {} {} {}; give that too, or leave it out",
                     entry.first, use.needs,
                     spec_of(use.needs).type == SettingType::texts ? "has" : "is", value);
  }
}

}  // namespace bitflock
