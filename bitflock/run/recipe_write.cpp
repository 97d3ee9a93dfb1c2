#include <yaml-cpp/yaml.h>

#include "bitflock/base/text.h"
#include "bitflock/run/recipe.h"
#include "bitflock/zoo/hub.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

void emit(YAML::Emitter& yaml, const std::string& text) {
  if (as_utf8(text) == text) {
    yaml << YAML::DoubleQuoted << text;
  } else {
    yaml << YAML::Binary(reinterpret_cast<const unsigned char*>(text.data()), text.size());
  }
}
void emit(YAML::Emitter& yaml, std::int64_t number) { yaml << number; }
void emit(YAML::Emitter& yaml, bool flag) { yaml << flag; }

void emit(YAML::Emitter& yaml, double number) {
  // The shortest digits that read back exactly. YAML 1.1 takes "1e-05" for text, but not "1.0e-05".
  std::string digits = fmt::format("{}", number);
  if (digits.find('.') == std::string::npos)
    digits.insert(std::min(digits.find('e'), digits.size()), ".0");
  yaml << digits;
}

template <class Item>
void emit(YAML::Emitter& yaml, const std::vector<Item>& items) {
  yaml << YAML::Flow << YAML::BeginSeq;
  for (const Item& item : items) emit(yaml, item);
  yaml << YAML::EndSeq;
}

std::string in_full(const std::string& path) {
  if (path.starts_with(kZooPrefix) || path.starts_with(kHubPrefix)) return path;
  const fs::path full = fs::absolute(path);
  // Behind a link, ".." does not lead back to where the path came from.
  return std::ranges::count(full, fs::path("..")) > 0 ? fs::weakly_canonical(full)
                                                      : full.lexically_normal();
}

using Specs = std::vector<const SettingSpec*>;

// Into the open map, with "data.mean" as "mean" inside "data".
void emit_settings(YAML::Emitter& yaml, const Settings& settings, const Specs& specs) {
  std::string group;
  for (const SettingSpec* spec : specs) {
    const Names parts = split(spec->key, ".");
    const std::string own_group = parts.size() > 1 ? parts.front() : "";
    if (own_group != group && !group.empty()) yaml << YAML::EndMap;
    if (own_group != group && !own_group.empty()) yaml << own_group << YAML::BeginMap;
    group = own_group;
    yaml << parts.back();
    if (!settings.has(spec->key)) {
      yaml << YAML::Null;
    } else if (spec->is_path()) {
      emit(yaml, in_full(settings.text(spec->key)));
    } else {
      std::visit([&](const auto& value) { emit(yaml, value); }, settings.value(spec->key));
    }
  }
  if (!group.empty()) yaml << YAML::EndMap;
}

}  // namespace

std::string Recipe::text() const {
  Specs shared;
  Specs differing;
  for (const SettingSpec& spec : setting_specs()) {
    const bool is_shared = std::ranges::all_of(stages, [&](const Stage& stage) {
      return stage.settings.find(spec.key) == stages.front().settings.find(spec.key);
    });
    // Shared, train.head would reach only the first stage that trains.
    (is_shared && (spec.key != "train.head" || stages.size() == 1 ||
                   stages.front().settings.find(spec.key) != Settings::Value("new"))
         ? shared
         : differing)
        .push_back(&spec);
  }
  YAML::Emitter yaml;
  yaml << YAML::BeginMap << "format" << kFormat << "stages";
  yaml << (differing.empty() ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
  for (const Stage& stage : stages) {
    if (differing.empty()) {
      yaml << stage.name;
      continue;
    }
    yaml << YAML::BeginMap << stage.name << YAML::BeginMap;
    emit_settings(yaml, stage.settings, differing);
    yaml << YAML::EndMap << YAML::EndMap;
  }
  yaml << YAML::EndSeq << "inputs" << YAML::BeginMap;
  emit(yaml << "model", in_full(model));
  emit(yaml << "data", in_full(data));
  yaml << YAML::EndMap;
  emit_settings(yaml, stages.front().settings, shared);
  yaml << YAML::EndMap;
  return fmt::format("{}\n", yaml.c_str());
}

}  // namespace bitflock
