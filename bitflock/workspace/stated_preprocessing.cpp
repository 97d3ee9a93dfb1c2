#include "bitflock/workspace/open_model.h"

#include "bitflock/base/text.h"
#include "bitflock/data/slices.h"
#include "bitflock/exec/flow.h"
#include "bitflock/tasks/metadata.h"

namespace bitflock {
namespace {

using Kind = Basis::Kind;
using Numbers = std::vector<double>;

bool has_normalization(const Settings& settings) {
  return settings.has("data.normalize") || (settings.has("data.mean") && settings.has("data.std"));
}

void fill_normalization(Settings& settings, const char* name, const std::string& channels) {
  settings.fill("data.channels", channels);
  const Normalization known = Normalization::named(name, settings.text("data.channels"));
  settings.fill("data.mean", fmt::format("{}", known.mean));
  settings.fill("data.std", fmt::format("{}", known.deviation));
}

// The declared axes of the image, without that of the batch.
Ints image_axes(const Graph& graph) {
  Ints sizes;
  for (const Dimension& axis : main_input(graph).shape.value_or(std::vector<Dimension>{}))
    sizes.push_back(axis.size);
  if (sizes.size() == 4) sizes.erase(sizes.begin());
  return sizes;
}

const char* usual_channels(const Graph& graph) {
  const Ints axes = image_axes(graph);
  return axes.size() == 3 && (axes[0] == 1 || (axes[0] != 3 && axes[2] == 1)) ? "gray" : "rgb";
}

void fill_from_config(Settings& settings, const Graph& graph, const ExporterConfig& config) {
  const auto channels = config.settings.find("data.channels");
  const std::string own =
      settings.has("data.channels") ? settings.text("data.channels") : usual_channels(graph);
  if ((own == "gray") != (channels != config.settings.end() && channels->second == "gray")) return;
  const bool has_fixed_size =
      std::ranges::count_if(image_axes(graph), [](std::int64_t size) { return size > 3; }) == 2;
  for (const auto& [key, value] : config.settings) {
    if (key != "data.size" || !has_fixed_size) settings.fill(key, value);
  }
}

// Returns whether the file is Ultralytics'. YOLOv5's own exporter writes only a stride and names.
bool fill_from_ultralytics(Settings& settings, const Graph& graph) {
  const auto entry = [&](const char* key) {
    return graph.metadata.contains(key) ? lower_case(graph.metadata.at(key)) : "";
  };
  const bool is_signed = entry("author") == "ultralytics";
  if (!is_signed && (entry("stride").empty() || entry("names").empty())) return false;
  const auto& output = graph.outputs[0].shape;
  const bool classifies =
      entry("task").empty() ? output && output->size() == 2 : entry("task") == "classify";
  const bool is_yolov5_classifier = classifies && entry("task").empty();
  fill_normalization(settings, is_yolov5_classifier ? "imagenet" : "unit", usual_channels(graph));
  if (classifies) settings.fill("data.crop_ratio", "1");
  const bool stretches = (entry("head") + entry("description")).find("detr") != std::string::npos;
  if (!classifies) settings.fill("data.resize", stretches ? "stretch" : "letterbox");
  return true;
}

// What the first layer reads, or the first normalization that has been learnt.
std::string first_feature(const Graph& graph) {
  const Flow flow(graph);
  const auto first = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return (multiplies(node) || node.op == "BatchNormalization") &&
           flow.is_activation(node.inputs[0]);
  });
  return first == graph.nodes.end() ? "" : first->inputs[0];
}

// For each channel of the input, the mean and deviation with which it gets to `feature`. Measuring
// them works for any operators and layout. Nothing unless that way is affine.
std::optional<Normalization> measure_normalization(const Model& model, const std::string& feature,
                                                   const Preprocessing& how, ThreadPool& threads) {
  constexpr double kProbe = 100;
  const FixedModel front(model, threads, {feature});
  const auto response = [&](std::int64_t channel, double value) {
    const at::Tensor image = blank_input(how, 1);
    image.select(how.model_takes_nhwc ? 3 : 1, channel).fill_(value);
    return front({image})[0].cpu().to(at::kDouble).flatten();
  };
  const at::Tensor of_black = response(0, 0);
  Normalization inner;
  for (std::int64_t channel = 0; channel < how.channel_count(); ++channel) {
    const at::Tensor slopes = (response(channel, kProbe) - of_black) / kProbe;
    const auto place = slopes.abs().argmax().item<std::int64_t>();
    const auto slope = slopes[place].item<double>();
    const auto further = (response(channel, 2 * kProbe) - of_black)[place].item<double>();
    const bool is_affine = slope > 0 && std::abs(further / (2 * kProbe * slope) - 1) < 1e-3;
    if (!is_affine) return std::nullopt;
    inner.mean.push_back(-of_black[place].item<double>() / slope);
    inner.deviation.push_back(1 / slope);
  }
  return inner;
}

bool all_within(const Numbers& values, double least, double most) {
  return std::ranges::all_of(values, [&](double value) { return value >= least && value <= most; });
}

// The inputs for which it makes sense to normalize like this; null if there are none.
const char* inputs_of(const Normalization& inner) {
  const auto is = [&](double least_mean, double most_mean, double least, double most) {
    return all_within(inner.mean, least_mean, most_mean) &&
           all_within(inner.deviation, least, most);
  };
  if (is(50, 180, 0.99, 257) || is(-0.01, 0.01, 254, 257)) return "raw";
  if (is(0.1, 0.7, 0.0038, 1.01) || is(-0.01, 0.01, 0.0038, 0.004)) return "unit";
  // torchvision's Inception turns ImageNet's normalization into that of its weights.
  return is(0.06, 0.42, 2.18, 2.24) ? "imagenet" : nullptr;
}

// In ImageNet's photographs, red is the brightest and blue the darkest.
bool has_blue_first(const Normalization& inner, double white) {
  const Numbers reversed = Normalization::named("imagenet", "bgr").mean;
  return std::ranges::equal(inner.mean, reversed, [&](double own, double known) {
    return std::abs(own / white - known) < 0.01;
  });
}

}  // namespace

Basis fill_from_files(Settings& settings, const Graph& graph, const ExporterConfig& config) {
  Basis basis;
  const auto credit = [&](Kind kind, const std::string& source) {
    if (!basis.exists() && has_normalization(settings)) basis = {kind, "by " + source};
  };
  credit(Kind::settings, "the settings");
  if (graph.metadata.contains("bitflock.data.mean")) {
    fill_from_metadata(settings, graph);
    credit(Kind::own_file, "the model's metadata");
    return basis;
  }
  // The metadata in a file is surely its own, which a config beside it need not be.
  if (fill_from_ultralytics(settings, graph)) {
    credit(Kind::exporter, "Ultralytics' metadata");
  } else if (graph.metadata.contains("bitflock.detect.anchors")) {
    fill_normalization(settings, "unit", usual_channels(graph));
    credit(Kind::exporter, "Darknet's convention");
  } else {
    fill_from_config(settings, graph, config);
    credit(Kind::exporter, config.source);
  }
  fill_from_metadata(settings, graph);
  return basis;
}

void expand_normalize(Settings& settings, const Settings& given) {
  if (!given.has("data.normalize")) return;
  const std::string name = given.text("data.normalize");
  const std::string channels = settings.text("data.channels");
  const bool turns = name == "caffe" && channels != "gray" && !given.has("data.channels");
  Normalization::named(name, turns ? "bgr" : channels).set(settings);
  for (const char* key : {"data.mean", "data.std"}) {
    if (given.has(key) && given.find(key) != settings.find(key))
      throw InputError("data.normalize={} means {}={}, not {}; give only one of the two", name, key,
                       settings.spelled(key), given.spelled(key));
  }
}

Basis fill_from_graph(Settings& settings, const Model& model, const Preprocessing& how,
                      ThreadPool& threads) {
  const Port& input = main_input(model.graph);
  const std::string feature = first_feature(model.graph);
  const bool takes_bytes = input.type == at::kByte;
  std::optional<Normalization> inner;
  if (!feature.empty() && feature != input.name)
    inner = measure_normalization(model, feature, how, threads);
  const char* name = inner ? inputs_of(*inner) : nullptr;
  if (takes_bytes) name = "raw";
  if (name == nullptr) return {};
  const bool is_bgr = inner && (has_blue_first(*inner, 1) || has_blue_first(*inner, 255));
  fill_normalization(settings, name, is_bgr ? "bgr" : how.channels);
  return {Kind::graph, takes_bytes ? "since the model takes bytes"
                                   : "since the graph normalizes its input itself"};
}

}  // namespace bitflock
