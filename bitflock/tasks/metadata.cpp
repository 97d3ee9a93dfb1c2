#include "bitflock/tasks/metadata.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"
#include "bitflock/data/bounded_yaml.h"
#include "bitflock/exec/flow.h"
#include "bitflock/targets/target.h"
#include "bitflock/tasks/table.h"
#include "bitflock/zoo/darknet.h"

namespace bitflock {
namespace {

constexpr const char* kFormat = "1";
constexpr const char* kClassesKey = "bitflock.classes";
constexpr std::string_view kTarget = "quant.target";

// Ultralytics writes Python's spelling of a dict or a list, which is YAML too. It is only a hint.
template <class Value>
std::optional<Value> foreign_metadata(const Graph& graph, const char* key) {
  const auto found = graph.metadata.find(key);
  if (found == graph.metadata.end()) return std::nullopt;
  try {
    return load_bounded_yaml(found->second).as<Value>();
  } catch (const YAML::Exception&) {
    return std::nullopt;
  }
}

}  // namespace

std::string metadata_key(std::string_view setting) { return fmt::format("bitflock.{}", setting); }

void require_known_format(const Graph& graph, const std::string& path) {
  const auto format = graph.metadata.find(kFormatKey);
  if (format != graph.metadata.end() && format->second != kFormat)
    throw InputError("model '{}' has bitflock format {}; upgrade bitflock to open it", path,
                     format->second);
}

bool is_quantized(const Graph& graph) {
  return graph.uses(kQuantizer) || graph.uses("DequantizeLinear");
}

void fill_stored(Settings& settings, const Graph& graph, std::string_view key) {
  const auto found = graph.metadata.find(metadata_key(key));
  try {
    if (found != graph.metadata.end()) settings.fill(key, found->second);
  } catch (const InputError& error) {
    throw InputError("in the model's metadata, {}; give the setting yourself", error.what());
  }
}

void fill_from_metadata(Settings& settings, const Graph& graph) {
  for (const SettingSpec& spec : setting_specs()) {
    if (spec.is_stored) fill_stored(settings, graph, spec.key);
  }
  settings.fill(kTarget, Target::all().front().name);
  for (const TaskRow& task : all_tasks()) {
    if (settings.has(task.implied_by)) settings.fill("task", task.name);
  }
  const Ints size = foreign_metadata<Ints>(graph, "imgsz").value_or(Ints{});
  const auto& shape = main_input(graph).shape;
  if (size.size() == 2 && shape && shape->size() == 4 && (*shape)[2].size < 0)
    settings.fill("data.size", fmt::format("[{},{}]", size[0], size[1]));
}

Names classes_in_metadata(const Graph& graph) {
  const auto found = graph.metadata.find(kClassesKey);
  if (found == graph.metadata.end()) {
    Names names = foreign_metadata<Names>(graph, "names").value_or(Names{});
    using Numbered = std::map<std::int64_t, std::string>;
    for (const auto& [number, name] :
         foreign_metadata<Numbered>(graph, "names").value_or(Numbered{}))
      names.push_back(as_utf8(name));
    return names;
  }
  try {
    return nlohmann::json::parse(found->second).get<Names>();
  } catch (const nlohmann::json::exception&) {
    throw InputError("the model's metadata {} is not a JSON list of names", kClassesKey);
  }
}

Ints keypoint_shape_in_metadata(const Graph& graph) {
  return foreign_metadata<Ints>(graph, kKeypointShapeKey).value_or(Ints{});
}

void write_classes(Graph& graph, const Names& classes) {
  if (classes.empty()) return;
  graph.metadata[kClassesKey] = nlohmann::json(classes).dump();
  // Ultralytics' own tools go by this one.
  const auto theirs = graph.metadata.find("names");
  if (theirs == graph.metadata.end() || classes_in_metadata({.metadata = {*theirs}}) == classes)
    return;
  Names entries;
  for (const std::string& name : classes)
    entries.push_back(fmt::format("{}: {}", entries.size(), nlohmann::json(name).dump()));
  theirs->second = fmt::format("{{{}}}", fmt::join(entries, ", "));
}

void write_target(Graph& graph, const Settings& settings) {
  graph.metadata[metadata_key(kTarget)] = settings.text(kTarget);
}

void write_metadata(Graph& graph, const Settings& settings, const Names& classes) {
  graph.metadata[kFormatKey] = std::string(kFormat);
  graph.metadata.erase(kTrainedLayersKey);
  const TaskRow& task = task_of(settings);
  for (const SettingSpec& spec : setting_specs()) {
    // A task that cannot read the outputs says how this run trained, not what the model is for.
    if (!settings.has(spec.key) || spec.key == kTarget ||
        (spec.key == "task" && !task.reads_outputs))
      continue;
    if (spec.is_stored || std::ranges::count(task.scoring_settings, spec.key) > 0)
      graph.metadata[metadata_key(spec.key)] = settings.spelled(spec.key);
  }
  if (is_quantized(graph)) write_target(graph, settings);
  write_classes(graph, classes);
}

}  // namespace bitflock
