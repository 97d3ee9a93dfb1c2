#include "bitflock/zoo/stated_network.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "bitflock/base/nesting.h"
#include "bitflock/base/text.h"
#include "bitflock/zoo/config_file.h"

namespace bitflock {
namespace {

using Json = nlohmann::json;
using Words = std::set<std::string_view>;

bool holds_any(std::string_view text, const Words& words) {
  return std::ranges::any_of(words,
                             [&](auto word) { return text.find(word) != std::string::npos; });
}

// "ResNet-18" and "timm/resnet18.a1_in1k" are both resnet18.
std::string bare_name(std::string_view name) {
  name.remove_prefix(name.find_last_of("/:") + 1);
  std::string bare = lower_case(name.substr(0, name.find('.')));
  std::erase_if(bare, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return bare;
}

bool is_plain(std::string_view name) {
  static const Words plain = {"gluonresnet18v1b", "gluonresnet50v1b", "mobilenetv2",
                              "mobilenetv2100",   "resnet18",         "resnet50",
                              "sslresnet18",      "sslresnet50",      "swslresnet18",
                              "swslresnet50",     "tvresnet50"};
  return plain.contains(bare_name(name));
}

// Outside timm's own files a name may be anything, such as "resnet18_flowers" or "MyNet".
bool names_a_variant(std::string_view name) {
  return holds_any(bare_name(name), {"resnetblur", "resnetaa", "resnet50gn", "blurpool"});
}

// timm's arguments, and the options of transformers' ResNet and MobileNetV2.
bool changes_nothing(const std::string& key, const Json& value, bool is_mobilenet) {
  static const Json usual = Json::parse(R"({
      "avg_down": [false], "base_width": [64], "block_args": [{}], "block_reduce_first": [1],
      "bn_eps": [1e-5], "cardinality": [1], "down_kernel_size": [1],
      "downsample_in_bottleneck": [false], "downsample_in_first_stage": [false],
      "global_pool": ["avg", "fast", "fastavg"], "norm_layer": ["batchnorm", "batchnorm2d"],
      "output_stride": [32], "pad_type": [""], "replace_stem_pool": [false], "stem_type": [""],
      "stem_width": [64], "tf_padding": [false]})");
  // These serve training or loading, or show in the tensors' shapes.
  static const Words harmless = {"bn_momentum", "channels",      "device",      "dtype",
                                 "exportable",  "features_only", "img_size",    "in_chans",
                                 "layers",      "no_jit",        "num_classes", "out_indices",
                                 "scriptable",  "zero_init_last"};
  if (value.is_null() || harmless.contains(key) || holds_any(key, {"drop", "pretrained"}))
    return true;
  if (key == "act_layer" || key == "hidden_act") return value == (is_mobilenet ? "relu6" : "relu");
  return std::ranges::count(member(usual, key), value) > 0;
}

std::string architecture_in(const Json& config) {
  for (const Json* place : {&config, &member(config, "pretrained_cfg")}) {
    if (const Json& name = member(*place, "architecture"); name.is_string())
      return name.get<std::string>();
  }
  return "";
}

std::string shown(const Json& value) {
  constexpr std::size_t kLongest = 60;
  return value.dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, kLongest);
}

// What in a config departs from the plain networks; empty if nothing does.
std::string departure_in(const Json& config, bool is_surely_its_own) {
  const std::string name = architecture_in(config);
  const bool is_timms = config.contains("pretrained_cfg") || config.contains("num_features") ||
                        config.contains("model_args");
  // Of the other networks, only these have tensors that could be mistaken.
  const bool is_related = holds_any(bare_name(name), {"resnet", "resnext", "mobilenet"}) &&
                          holds_any(bare_name(name), {"18", "50", "v2"});
  if (!name.empty() && !is_plain(name) &&
      (names_a_variant(name) || (is_timms && (is_surely_its_own || is_related))))
    return "names the network " + shown(name);

  const Json& type = member(config, "model_type");
  Json options = is_related ? member(config, "model_args") : Json();
  if (!options.is_object()) options = Json::object();
  if (is_related && config.contains("global_pool")) options["global_pool"] = config["global_pool"];
  // A model without its last layer has no use for the pool.
  if (member(config, "num_classes") == 0) options.erase("global_pool");
  for (const char* key : {"hidden_act", "downsample_in_bottleneck", "downsample_in_first_stage",
                          "output_stride", "tf_padding"}) {
    if (type == "resnet" || type == "mobilenet_v2") options[key] = member(config, key);
  }
  const bool is_mobilenet = type == "mobilenet_v2" || holds_any(bare_name(name), {"mobilenet"});
  for (const auto& [key, value] : options.items()) {
    if (!changes_nothing(key, value, is_mobilenet))
      return fmt::format("sets {} to {}", as_utf8(key), shown(value));
  }
  return "";
}

Json parsed(const std::string& text) {
  return line_of_too_many_brackets(text) ? Json() : Json::parse(text, nullptr, false);
}

// A block shrinks its map in its shortcut, and in its first layer of 3x3.
bool has_misplaced_stride(const Notes& notes, const std::string& layer, const std::string& stride) {
  if (!layer.ends_with(".0.conv1")) return false;
  const std::string block = layer.substr(0, layer.rfind('.'));
  const bool shrinks = !block.ends_with("layer1.0") && !notes.contains(block + ".conv3.stride");
  return stride != (shrinks ? "2" : "1");
}

}  // namespace

void refuse_network(const std::string& source, const std::string& evidence) {
  throw InputError(
      "weights '{}' are not those of a plain ResNet-18, ResNet-50 or MobileNetV2: {}; other "
      "architectures are not supported as weights, so export this one to ONNX",
      source, evidence);
}

void require_plain_by_config(const fs::path& file, const std::string& source) {
  if (const auto config = ConfigFile::beside(file, kModelConfig)) {
    const std::string name = architecture_in(config->root);
    const Described described = described_by_configs(file, name);
    const std::string departure = departure_in(config->root, described == Described::this_one);
    if (described != Described::another && !departure.empty())
      refuse_network(source, fmt::format("'{}' {}", config->path.string(), departure));
    if (described == Described::this_one && is_plain(name)) return;
  }
  if (names_a_variant(source)) refuse_network(source, "their name is that of a variant");
}

void require_plain_by_notes(const Notes& notes, const std::string& source) {
  const auto require = [&](const Json& config) {
    const std::string departure = config.is_object() ? departure_in(config, true) : "";
    if (!departure.empty()) refuse_network(source, "the file " + departure);
  };
  const auto note = [&](const char* key) { return notes.contains(key) ? notes.at(key) : ""; };
  require(parsed(note("config")));
  // timm's training script keeps its arguments in each checkpoint.
  for (const char* key : {"architecture", "arch", "model_name", "args.model"}) {
    if (note(key).empty()) continue;
    Json config = {{"architecture", note(key)}};
    if (const Json arguments = parsed(note("model_args")); arguments.is_object())
      config["model_args"] = arguments;
    for (const char* pool : {"global_pool", "args.gp"}) {
      if (!note(pool).empty()) config["global_pool"] = note(pool);
    }
    for (const auto& [name, text] : notes) {
      if (!name.starts_with("args.model_kwargs.")) continue;
      const Json number = parsed(text);
      config["model_args"][name.substr(name.rfind('.') + 1)] =
          number.is_number() ? number : Json(text);
    }
    require(config);
  }
}

void require_plain_layers(const Notes& notes, const std::string& prefix, bool is_mobilenet,
                          const std::string& source) {
  const std::string activation = is_mobilenet ? ".ReLU6" : ".ReLU";
  const bool is_classifier = notes.contains(
      fmt::format("{}{}.{}", prefix, is_mobilenet ? "classifier" : "fc", kClassNote));
  for (const auto& [key, text] : notes) {
    const std::size_t dot = key.rfind('.');
    if (!key.starts_with(prefix) || dot == std::string::npos || dot < prefix.size()) continue;
    const std::string whole = key.substr(0, dot);
    const std::string layer = whole.substr(prefix.size());
    const std::string attribute = key.substr(dot + 1);
    if (!is_encoder_layer(layer)) continue;
    const bool is_odd_kind = (holds_any(text, {".activation"}) && !text.ends_with(activation)) ||
                             (text.ends_with(".AvgPool2d") && layer != "avgpool") ||
                             holds_any(text, {"AdaptiveMaxPool2d", "BlurPool", "Same"}) ||
                             (layer == "maxpool" && !text.ends_with(".MaxPool2d"));
    if (attribute == kClassNote && is_odd_kind)
      refuse_network(source, fmt::format("its layer '{}' is a {}", layer, as_utf8(text)));
    // An encoder alone only starts a model, which has strides of its own.
    if (is_classifier && ((attribute == "dilation" && text != "1") ||
                          (attribute == "stride" && layer == "conv1" && text != "2") ||
                          (attribute == "stride" && has_misplaced_stride(notes, whole, text))))
      refuse_network(source, fmt::format("its layer '{}' has a {} of {}", layer, attribute, text));
  }
}

bool is_encoder_layer(std::string_view name) {
  static const Words parts = {
      "act1",     "avgpool",     "blocks", "bn1",    "bn2",    "conv1",  "conv_head", "conv_stem",
      "features", "global_pool", "layer1", "layer2", "layer3", "layer4", "maxpool",   "relu"};
  return parts.contains(name.substr(0, name.find('.')));
}

}  // namespace bitflock
