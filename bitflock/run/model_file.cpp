#include "bitflock/run/model_file.h"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <array>
#include <nlohmann/json.hpp>

#include "bitflock/base/activity.h"
#include "bitflock/base/digest.h"
#include "bitflock/base/text.h"
#include "bitflock/data/bounded_yaml.h"
#include "bitflock/graph/flow.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/passes.h"
#include "bitflock/zoo/codecs.h"
#include "bitflock/zoo/darknet.h"
#include "bitflock/zoo/hub.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

constexpr const char* kFormat = "1";
constexpr const char* kFormatKey = "bitflock.format";
constexpr const char* kClassesKey = "bitflock.classes";
constexpr const char* kTarget = "quant.target";
constexpr std::array kStoredSettings = {
    "task",        "data.mean",         "data.std",          "data.channels",
    "data.size",   "data.resize",       "data.crop_ratio",   "data.white",
    "data.ignore", "data.depth_scale",  "dense.heads",       kTarget,
    "detect.head", "detect.anchors",    "detect.grid_scale", "detect.class_ids",
    "detect.tile", "detect.tile_above", "codec.metric",      "codec.lambda"};

// `predict` has other defaults, and does not take these.
constexpr std::array kScoringSettings = {"detect.classes_per_box", "detect.nms",
                                         "detect.max_boxes"};

std::string metadata_key(const char* setting) { return fmt::format("bitflock.{}", setting); }

void fill_stored(Settings& settings, const Graph& graph, std::span<const char* const> keys) {
  for (const char* setting : keys) {
    const auto found = graph.metadata.find(metadata_key(setting));
    if (found == graph.metadata.end()) continue;
    try {
      settings.fill(setting, found->second);
    } catch (const InputError& error) {
      throw InputError("in the model's metadata, {}; give the setting yourself", error.what());
    }
  }
}

bool exists_here(const std::string& path) {
  const UsingFile use("looking for", path);
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// For any size, until one is chosen.
Graph classifier_of(const Pretrained& weights, const std::string& source) {
  constexpr std::int64_t kUsualSide = 224;
  if (weights.classes() == 0)
    throw InputError(
        "weights '{}' lack the last layer; give them as zoo.weights to 'bitflock train zoo:{}'",
        source, weights.architecture);
  Graph graph = build_imagenet_classifier(
      {3, kUsualSide, kUsualSide, weights.classes(), Key(0), &weights, weights.architecture});
  graph.inputs[0].shape = {{-1, "N"}, {3}, {-1, "height"}, {-1, "width"}};
  graph.metadata = {{kSizeStepKey, "1"}, {metadata_key("data.size"), std::to_string(kUsualSide)}};
  return graph;
}

Graph graph_of_weights(const std::string& source) {
  const NamedTensors tensors = parse_weights(read_file(fetch_weights(source), "model"), source);
  try {
    if (std::optional<Graph> codec = import_codec(tensors)) return *codec;
  } catch (const InputError& error) {
    throw InputError("weights '{}' are not those of CompressAI's {}: {}", source,
                     fmt::join(kCodecNames, ", "), error.what());
  }
  return classifier_of(Pretrained::among(tensors, source), source);
}

std::string onnx_bytes_of(const std::string& path) {
  if (names_weights(path)) return serialize_onnx(graph_of_weights(path));
  return is_darknet_file(path) ? serialize_onnx(read_darknet(path)) : read_onnx_bytes(path);
}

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

Facts facts_of_file(const std::string& bytes) {
  Facts facts;
  facts.add("the file", fmt::format("{} bytes, digest {}", bytes.size(), digest(bytes)));
  return facts;
}

std::string model_source(const Job& job) {
  if (!job.model.starts_with(kZooPrefix) || !job.settings.has("zoo.weights")) return job.model;
  const Architecture& architecture = Architecture::named(job.model.substr(kZooPrefix.size()));
  return architecture.is_encoder || architecture.task == "codec" ? job.settings.text("zoo.weights")
                                                                 : job.model;
}

ModelFile read_model(const std::string& path, Fleet& fleet) {
  if (path.starts_with(kZooPrefix))
    throw InputError("{} has no weights yet; run 'bitflock train' on it first", path);
  set_activity("reading the model");
  std::optional<std::string> own;
  if (exists_here(path)) own = onnx_bytes_of(path);
  const std::string bytes = fleet.once([&] { return own ? *own : onnx_bytes_of(path); });
  fleet.require_same("the model", [&] { return facts_of_file(own.value_or(bytes)); });
  return {parse_onnx(bytes, path), std::ssize(bytes), facts_of_file(bytes)};
}

ModelFile load_model(const std::string& path, Fleet& fleet) {
  ModelFile file = read_model(path, fleet);
  const auto format = file.graph.metadata.find(kFormatKey);
  if (format != file.graph.metadata.end() && format->second != kFormat) {
    throw InputError("model '{}' has bitflock format {}; upgrade bitflock to open it", path,
                     format->second);
  }
  file.graph = import_graph(std::move(file.graph), path);
  return file;
}

ExporterConfig exporter_config(const Job& job, Fleet& fleet) {
  const bool is_built_in = job.model.starts_with(kZooPrefix);
  if (is_built_in && !job.settings.has("zoo.weights")) return {};
  const std::string bytes = fleet.once([&] {
    const auto [source, settings, classes] =
        read_exporter_config(is_built_in ? job.settings.text("zoo.weights") : job.model);
    return nlohmann::json::array({source, settings, classes}).dump();
  });
  const nlohmann::json shared = nlohmann::json::parse(bytes);
  return {shared[0], shared[1], shared[2]};
}

void require_trained(const Graph& graph, const Job& job) {
  if (!graph.name.empty() && model_source(job) != job.model &&
      job.model != fmt::format("{}{}", kZooPrefix, graph.name))
    throw InputError("zoo.weights '{}' are those of a {}, not of {}", model_source(job), graph.name,
                     job.model);
  const auto found = graph.metadata.find(kTrainedLayersKey);
  if (found == graph.metadata.end() || job.command == "train") return;
  throw InputError(
      "model '{}' has {}; put its whole .weights file beside it, or run 'bitflock train' on it "
      "first",
      job.model,
      found->second == "0"
          ? "no weights"
          : fmt::format("weights for only its first {} convolutions", found->second));
}

bool is_quantized(const Graph& graph) {
  return graph.uses(kQuantizer) || graph.uses("DequantizeLinear");
}

void fill_scoring_from_metadata(Settings& settings, const Graph& graph) {
  fill_stored(settings, graph, kScoringSettings);
}

void fill_from_metadata(Settings& settings, const Graph& graph) {
  fill_stored(settings, graph, kStoredSettings);
  settings.fill(kTarget, "onnxruntime");
  if (settings.has("dense.heads")) settings.fill("task", "dense");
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
  for (const char* setting : kStoredSettings) {
    if (!settings.has(setting) || setting == kTarget) continue;
    // Distilling says how this run trained, not what the model is for.
    const std::string value = settings.spelled(setting);
    if (value != "distill") graph.metadata[metadata_key(setting)] = value;
  }
  for (const char* setting : kScoringSettings) {
    if (settings.has(setting) && settings.find("task") == Settings::Value("detect"))
      graph.metadata[metadata_key(setting)] = settings.spelled(setting);
  }
  if (is_quantized(graph)) write_target(graph, settings);
  write_classes(graph, classes);
}

}  // namespace bitflock
