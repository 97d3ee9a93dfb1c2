#include "bitflock/workspace/model_file.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "bitflock/base/activity.h"
#include "bitflock/base/digest.h"
#include "bitflock/passes/passes.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/zoo/codecs.h"
#include "bitflock/zoo/darknet.h"
#include "bitflock/zoo/hub.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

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

}  // namespace

Facts facts_of_file(const std::string& bytes) {
  Facts facts;
  facts.add("the file", fmt::format("{} bytes, digest {}", bytes.size(), digest(bytes)));
  return facts;
}

std::string model_source(const Job& job) {
  if (!job.model.starts_with(kZooPrefix) || !job.settings.has("zoo.weights")) return job.model;
  const Architecture& architecture = Architecture::named(job.model.substr(kZooPrefix.size()));
  return architecture.is_encoder || architecture.build == nullptr ? job.settings.text("zoo.weights")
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
  require_known_format(file.graph, path);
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
  if (found == graph.metadata.end() || job.role.teaches) return;
  throw InputError(
      "model '{}' has {}; put its whole .weights file beside it, or run 'bitflock train' on it "
      "first",
      job.model,
      found->second == "0"
          ? "no weights"
          : fmt::format("weights for only its first {} convolutions", found->second));
}

}  // namespace bitflock
