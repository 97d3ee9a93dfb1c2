#include "bitflock/zoo/exporter_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "bitflock/base/text.h"
#include "bitflock/zoo/config_file.h"
#include "bitflock/zoo/hub.h"

namespace bitflock {
namespace {

using Json = nlohmann::json;
using Reals = std::vector<double>;
using Found = std::map<std::string, std::string>;

// The defaults of Hugging Face's image processors, by the names of their classes and of the model
// types that use them. "mean" names image_mean and image_std. "size_is" says what a size of one
// number means, if not a square.
constexpr std::array<std::pair<std::string_view, std::string_view>, 20> kProcessors = {{
    {"vit swin swinv2 vit_mae vit_msn dinat nat swiftformer siglip layoutlmv3",
     R"({"mean": "signed", "size": 224})"},
    {"beit deit data2vec-vision",
     R"({"mean": "signed", "size": 256, "do_center_crop": true, "crop_size": 224})"},
    {"bit clip chineseclip vithybrid dinov2 focalnet hiera",
     R"({"mean": "clip", "size": 224, "size_is": "shortest_edge", "do_center_crop": true,
         "crop_size": 224})"},
    {"blip", R"({"mean": "clip", "size": 384})"},
    {"convnext convnextv2 cvt regnet resnet van",
     R"({"mean": "signed", "size": 384, "size_is": "cropped_edge", "crop_pct": 0.875})"},
    {"detr conditionaldetr deformabledetr deta yolos maskformer mask2former oneformer",
     R"({"mean": "imagenet", "size_is": "shortest_edge"})"},
    {"dpt", R"({"mean": "signed", "size": 384})"},
    {"efficientformer", R"({"mean": "imagenet", "size": 224, "do_center_crop": true,
                            "crop_size": 224})"},
    {"efficientnet", R"({"mean": "signed", "size": 346, "crop_size": 289, "include_top": true})"},
    {"glpn swin2sr", R"({"do_normalize": false, "do_resize": false})"},
    {"layoutlmv2", R"({"do_normalize": false, "do_rescale": false, "do_flip_channel_order": true,
                       "size": 224})"},
    {"levit", R"({"mean": "imagenet", "size": 224, "size_is": "shortest_edge", "crop_pct": 0.875,
                  "do_center_crop": true, "crop_size": 224})"},
    {"mobilenetv1 mobilenetv2 mobilenet_v1 mobilenet_v2",
     R"({"mean": "signed", "size": 256, "size_is": "shortest_edge", "do_center_crop": true,
         "crop_size": 224})"},
    {"mobilevit mobilevitv2",
     R"({"do_normalize": false, "do_flip_channel_order": true, "size": 224,
         "size_is": "shortest_edge", "do_center_crop": true, "crop_size": 256})"},
    {"owlvit", R"({"mean": "clip", "size": 768})"},
    {"poolformer", R"({"mean": "imagenet", "size": 224, "size_is": "shortest_edge",
                       "crop_pct": 0.9, "do_center_crop": true, "crop_size": 224})"},
    {"pvt pvt_v2", R"({"mean": "imagenet", "size": 224})"},
    {"rtdetr rt_detr", R"({"mean": "imagenet", "do_normalize": false, "size": 640})"},
    {"sam", R"({"mean": "imagenet", "size_is": "longest_edge"})"},
    {"segformer upernet", R"({"mean": "imagenet", "size": 512})"},
}};

// The members of one object of a file. Each is either missing, or of the right kind.
class Fields {
 public:
  Fields(const ConfigFile& file, Json object) : file_(file), object_(std::move(object)) {}

  [[nodiscard]] const Json& operator[](std::string_view key) const { return member(object_, key); }
  [[nodiscard]] bool has(std::string_view key) const { return !(*this)[key].is_null(); }
  void require(bool holds, std::string_view key, std::string_view kind) const {
    if (!holds) file_.refuse(fmt::format("its {} must be {}", key, kind));
  }

  [[nodiscard]] bool flag(std::string_view key, bool otherwise = false) const {
    require(!has(key) || (*this)[key].is_boolean(), key, "true or false");
    return has(key) ? (*this)[key].get<bool>() : otherwise;
  }
  [[nodiscard]] Reals numbers(std::string_view key) const {
    Reals values;
    for (const Json& value : (*this)[key]) {  // a number is a list of itself
      require(value.is_number() && !(*this)[key].is_object(), key, "made of numbers");
      values.push_back(value.get<double>());
    }
    return values;
  }
  [[nodiscard]] Reals positives(std::string_view key) const {
    Reals values = numbers(key);
    require(std::ranges::all_of(values, [](double value) { return value > 0; }), key, "above 0");
    return values;
  }
  [[nodiscard]] double positive(std::string_view key, double otherwise) const {
    const Reals values = positives(key);
    require(values.size() <= 1, key, "one number");
    return values.empty() ? otherwise : values[0];
  }
  /// Height and width. Empty if they depend on the image.
  [[nodiscard]] Reals sides(std::string_view key) const {
    Reals values;
    if ((*this)[key].is_object()) {
      const Fields inner(file_, (*this)[key]);
      if (inner.has("height") && inner.has("width"))
        values = {inner.positive("height", 0), inner.positive("width", 0)};
    } else {
      values = positives(key);
    }
    require(values.size() <= 2, key, "a height and a width");
    return values.empty() ? values : Reals{values.front(), values.back()};
  }

 private:
  const ConfigFile& file_;
  Json object_;
};

// Nine digits hold a float, and hide the rounding of 1/255.
std::string spelled(const Reals& values) { return fmt::format("[{:.9g}]", fmt::join(values, ",")); }

// What keeps less than the whole image is closest to a crop, even if it was stretched first.
void add_fitting(Found& found, const Reals& sides, bool stretches, double kept) {
  constexpr double kNearlyWhole = 0.95;
  found["data.size"] = spelled(sides);
  found["data.resize"] = stretches && kept >= kNearlyWhole ? "stretch" : "crop";
  if (found["data.resize"] == "crop")
    found["data.crop_ratio"] = fmt::format("{:.9g}", std::clamp(kept, 0.1, 1.0));
}

// A list, or an object with the keys "0", "1" and so on. Empty if it has gaps or only stand-ins.
std::vector<std::string> class_names(const Fields& fields, std::string_view key) {
  const Json& labels = fields[key];
  fields.require(labels.is_null() || labels.is_structured(), key, "a list of names");
  std::vector<std::string> names;
  bool stand_ins = true;
  for (std::size_t index = 0; index < labels.size(); ++index) {
    const Json& name = labels.is_array() ? labels[index] : member(labels, std::to_string(index));
    if (name.is_null()) return {};
    fields.require(name.is_string() || name.is_number_integer(), key, "a list of names");
    names.push_back(name.is_string() ? name.get<std::string>() : name.dump());
    stand_ins &= names.back() == fmt::format("LABEL_{}", index);
  }
  return stand_ins ? std::vector<std::string>{} : names;
}

bool is_timms(const Json& root) {
  const Json& mean = member(root, "mean");
  const bool has_mean = mean.is_array() && root.contains("std") &&
                        std::ranges::all_of(mean, [](const Json& value) { return value <= 1; });
  return root.contains("pretrained_cfg") ||
         (member(root, "architecture").is_string() &&
          (has_mean || root.contains("crop_pct") || root.contains("label_names")));
}

ExporterConfig read_timm(const ConfigFile& file) {
  const Fields top(file, file.root);
  const Fields fields(file, top.has("pretrained_cfg") ? top["pretrained_cfg"] : file.root);
  top.require(!top.has("pretrained_cfg") || top["pretrained_cfg"].is_object(), "pretrained_cfg",
              "an object");
  const Fields arguments(file, top["model_args"]);
  Found found;
  Reals size = fields.positives("input_size");
  fields.require(size.empty() || size.size() == 3, "input_size", "[channels, height, width]");
  const Reals mean = fields.numbers("mean");
  const Reals deviation = fields.positives("std");
  const double channels = arguments.positive("in_chans", size.empty() ? 3 : size[0]);
  if ((arguments.has("in_chans") || !size.empty()) && (channels == 1 || channels == 3))
    found["data.channels"] = channels == 1 ? "gray" : "rgb";
  // A model that was given other channels keeps the figures of its original.
  const auto fits = [&](const Reals& values) {
    return values.size() == 1 || static_cast<double>(values.size()) == channels;
  };
  if (fits(mean) && fits(deviation))
    found.insert({{"data.mean", spelled(mean)}, {"data.std", spelled(deviation)}});
  if (!size.empty()) {
    size = arguments.has("img_size") ? arguments.sides("img_size") : Reals{size[1], size[2]};
    arguments.require(!size.empty(), "img_size", "a height and a width");
    add_fitting(found, size, fields["crop_mode"] == "squash", fields.positive("crop_pct", 0.875));
    if (fields["crop_mode"] == "border") {
      found["data.resize"] = "letterbox";
      found.erase("data.crop_ratio");
    }
  }
  std::vector<std::string> classes = class_names(top, "label_names");
  for (const char* key : {"label_names", "labels"}) {
    if (classes.empty()) classes = class_names(fields, key);
  }
  return {"timm's config.json", found, classes};
}

// Null for a class that is not in the table.
Json defaults_of(const Json& processor, const Json& model_type) {
  Json kind = member(processor, "image_processor_type");
  if (kind.is_null()) kind = member(processor, "feature_extractor_type");
  if (kind.is_null()) kind = model_type;
  std::string name = kind.is_string() ? lower_case(kind.get<std::string>()) : "";
  name = name.substr(0, std::min(name.find("imageprocessor"), name.find("featureextractor")));
  static const std::map<std::string, std::pair<Reals, Reals>> normalizations = {
      {"signed", {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}}},
      {"imagenet", {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}}},
      {"clip", {{0.48145466, 0.4578275, 0.40821073}, {0.26862954, 0.26130258, 0.27577711}}}};
  for (const auto& [names, text] : kProcessors) {
    if (std::ranges::count(split(names, " "), name) == 0) continue;
    Json defaults = Json::parse(text);
    if (defaults.contains("mean")) {
      const auto& [mean, deviation] = normalizations.at(defaults["mean"].get<std::string>());
      defaults.update({{"image_mean", mean}, {"image_std", deviation}});
    }
    return defaults;
  }
  return nullptr;
}

// Pixels of 0 to 255 are rescaled, offset, normalized, and for EfficientNet divided once more.
void add_normalization(Found& found, const Fields& fields, bool gray) {
  const bool normalizes = fields.flag("do_normalize", true);
  const Reals means = normalizes ? fields.numbers("image_mean") : Reals{0};
  const Reals deviations = fields.positives("image_std");
  const bool divides_again = fields.flag("include_top");
  const bool flips = fields.flag("do_flip_channel_order");
  if (means.empty() || (deviations.empty() && (normalizes || divides_again))) return;
  fields.require(means.size() <= 4 && deviations.size() <= 4, "image_mean and image_std",
                 "a number for each channel");
  const bool rescales = fields.flag("do_rescale", true);
  const double white = 255 * (rescales ? fields.positive("rescale_factor", 1.0 / 255) : 1);
  const bool offsets = rescales && (fields.flag("rescale_offset") || fields["offset"] == true);
  const std::size_t count =
      std::max(means.size(), normalizes || divides_again ? deviations.size() : 1);
  const auto at = [&](const Reals& values, std::size_t channel) {
    fields.require(values.size() == 1 || values.size() == count, "image_mean and image_std",
                   "of one length");
    return values[channel % values.size()];
  };
  Reals mean;
  Reals deviation;
  for (std::size_t place = 0; place < count; ++place) {
    const std::size_t channel = flips ? count - 1 - place : place;
    mean.push_back((at(means, channel) + (offsets ? 1 : 0)) / white);
    deviation.push_back((normalizes ? at(deviations, channel) : 1) *
                        (divides_again ? at(deviations, channel) : 1) / white);
  }
  if (gray && count > 1) return;
  found.insert({{"data.mean", spelled(mean)}, {"data.std", spelled(deviation)}});
}

void add_geometry(Found& found, const ConfigFile& file, const Fields& fields) {
  const Fields size(file, fields["size"]);
  const Reals crop = fields.flag("do_center_crop") ? fields.sides("crop_size") : Reals{};
  if (!fields.flag("do_resize", true) || size.has("longest_edge")) return;
  const bool is_edge = fields["size"].is_number() && fields.has("size_is");
  if (is_edge && fields["size_is"] == "longest_edge") return;
  const double edge = is_edge ? fields.positive("size", 0) : size.positive("shortest_edge", 0);
  const double share = fields.positive("crop_pct", 1);
  if (edge > 0 && fields["size_is"] == "cropped_edge") {
    constexpr double kFirstStretched = 384;
    add_fitting(found, {edge, edge}, edge >= kFirstStretched, edge >= kFirstStretched ? 1 : share);
    return;
  }
  const Reals sides = edge > 0 ? Reals{edge, edge} : fields.sides("size");
  if (sides.empty()) return;
  if (!crop.empty()) {
    add_fitting(found, crop, edge == 0, std::max(crop[0] / sides[0], crop[1] / sides[1]) * share);
  } else if (edge == 0) {
    add_fitting(found, sides, true, 1);
    if (fields["keep_aspect_ratio"] == true || fields["do_pad"] == true) found.erase("data.resize");
  }
}

// Empty for the processors of sound and text.
Found read_processor(const ConfigFile& file, const Json& model) {
  Json merged = defaults_of(file.root, member(model, "model_type"));
  if (merged.is_null() && !file.root.contains("image_processor_type") &&
      !file.root.contains("image_mean") && !file.root.contains("do_rescale"))
    return {};
  for (const auto& [key, value] : file.root.items()) {
    if (!value.is_null()) merged[key == "do_flip_channels" ? "do_flip_channel_order" : key] = value;
  }
  const Fields fields(file, merged);
  const bool gray = member(model, "num_channels") == 1 || fields["do_grayscale"] == true;
  Found found;
  found["data.channels"] = fields.flag("do_flip_channel_order") ? "bgr" : "rgb";
  if (gray) found["data.channels"] = "gray";
  add_normalization(found, fields, gray);
  add_geometry(found, file, fields);
  return found;
}

}  // namespace

ExporterConfig read_exporter_config(const std::string& model) {
  const fs::path path = locate_weights(model);
  const auto config = ConfigFile::beside(path, kModelConfig);
  const Json root = config ? config->root : Json();
  const Json& named = member(root, "architecture");
  if (described_by_configs(path, named.is_string() ? named.get<std::string>() : "") !=
      Described::this_one)
    return {};
  ExporterConfig read;
  if (config && is_timms(root)) {
    read = read_timm(*config);
  } else if (config && (root.contains("model_type") || root.contains("architectures"))) {
    read = {"Hugging Face's config.json", {}, class_names(Fields(*config, root), "id2label")};
  }
  const auto processor =
      read.settings.empty() ? ConfigFile::beside(path, kPreprocessorConfig) : std::nullopt;
  if (processor) {
    read.settings = read_processor(*processor, root);
    if (!read.settings.empty()) read.source = "Hugging Face's preprocessor_config.json";
  }
  return read.settings.empty() && read.classes.empty() ? ExporterConfig{} : read;
}

}  // namespace bitflock
