#include "bitflock/zoo/darknet.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <cmath>
#include <functional>

#include "bitflock/graph/builder.h"
#include "bitflock/graph/limits.h"

namespace bitflock {
namespace {

constexpr double kMostWeights = 5e8;  // that an ONNX file holds
constexpr std::size_t kMostLayers = 10000;
// Routes add up channels and layers multiply strides, so both could grow without bound.
constexpr std::int64_t kMostChannels = 1000000;
constexpr double kWidestStride = 1e6;

// The values of a weights file, layer by layer.
class Weights {
 public:
  Weights(std::string_view bytes, std::string name) : name_(std::move(name)) {
    if (name_.empty()) return;
    std::array<std::int32_t, 3> version{};
    bytes.copy(reinterpret_cast<char*>(version.data()), sizeof version);
    // The count of images seen follows, and grew wider with version 0.2.
    const std::size_t header = sizeof version + (version[0] > 0 || version[1] >= 2 ? 8 : 4);
    if (bytes.size() <= header ||
        std::ranges::any_of(version, [](std::int32_t part) { return part < 0 || part >= 1000; }))
      throw InputError("'{}' is no Darknet weights file", name_);
    unread_ = bytes.substr(header);
  }

  [[nodiscard]] bool ended() const { return unread_.empty(); }

  at::Tensor take(const Ints& sizes, const CfgSection& layer) {
    const std::size_t bytes = c10::multiply_integers(sizes) * sizeof(float);
    if (bytes > unread_.size())
      throw InputError(
          "'{}' ends within the layer at line {} of '{}'; it is cut short, or belongs to another "
          "cfg",
          name_, layer.line, layer.source);
    at::Tensor values = at::empty(sizes, at::kFloat);
    std::memcpy(values.data_ptr(), unread_.data(), bytes);
    unread_.remove_prefix(bytes);
    return values;
  }

  void require_ended(const std::string& cfg) const {
    if (!ended())
      throw InputError(
          "'{}' has {} bytes more than '{}' needs; give the cfg that it was trained with, since "
          "train changes the classes itself",
          name_, unread_.size(), cfg);
  }

 private:
  std::string name_;
  std::string_view unread_;
};

struct DarknetFeature {
  std::string name;
  std::int64_t channels;
  double stride;  // 0 for one value of each channel
};

struct Grid {
  double stride;
  std::vector<double> anchors;
  double scale;
  std::int64_t classes;
  bool squares_sizes;
};

class DarknetBuilder {
 public:
  DarknetBuilder(Graph& graph, Weights weights, Key key)
      : graph_(graph), builder_(graph), weights_(std::move(weights)), key_(key) {}

  void build(const std::vector<CfgSection>& cfg) {
    DarknetFeature feature = {graph_.inputs[0].name, cfg[0].integer("channels", 3), 1};
    for (std::size_t i = 1; i < cfg.size(); ++i) {
      feature = layer(cfg[i], feature, i + 1 < cfg.size() && cfg[i + 1].kind == "yolo");
      require_within_limits(cfg[i], feature);
      layers_.push_back(feature);
    }
    weights_.require_ended(cfg[0].source);
    if (grids_.empty())
      throw InputError("'{}' has no [yolo] layer; only such detectors are read", cfg[0].source);
    describe_head();
    for (const auto& [tensor, draw] : untrained_) graph_.initializers[tensor] = draw();
  }

 private:
  using Draw = std::function<at::Tensor()>;

  void require_within_limits(const CfgSection& cfg, const DarknetFeature& made) const {
    if (layers_.size() == kMostLayers || std::ssize(graph_.nodes) > kMostNodes)
      cfg.refuse("", fmt::format("the model grows past the limit of {} layers or {} nodes",
                                 kMostLayers, kMostNodes));
    if (made.channels > kMostChannels)
      cfg.refuse("", fmt::format("the channels grow past the limit of {}", kMostChannels));
    if (made.stride != 0 && std::max(made.stride, 1 / made.stride) > kWidestStride)
      cfg.refuse("",
                 fmt::format("the image is scaled by more than the limit of {}", kWidestStride));
  }

  // It takes no memory until the whole cfg has proved sound.
  std::string untrained(std::string_view part, Draw draw) {
    std::string tensor = builder_.constant(name(part), {});
    untrained_[tensor] = std::move(draw);
    return tensor;
  }

  [[nodiscard]] std::string name(std::string_view part) const {
    return fmt::format("layer{}.{}", layers_.size(), part);
  }

  DarknetFeature layer(const CfgSection& cfg, const DarknetFeature& input, bool before_yolo) {
    if (cfg.kind == "convolutional" || cfg.kind == "conv") {
      // Decoding applies the sigmoid of new_coords itself.
      const DarknetFeature sums = convolution(cfg, input);
      return before_yolo && cfg.text("activation", "") == "logistic"
                 ? sums
                 : activated(cfg, sums, "logistic");
    }
    if (cfg.kind == "shortcut") return activated(cfg, combined(cfg, "Add", input), "linear");
    if (cfg.kind == "scale_channels" || cfg.kind == "sam") return combined(cfg, "Mul", input);
    if (cfg.kind == "route") return route(cfg);
    if (cfg.kind == "maxpool" || cfg.kind == "max") return max_pool(cfg, input);
    if (cfg.kind == "upsample") return upsample(cfg, input);
    if (cfg.kind == "avgpool")
      return {builder_.node("GlobalAveragePool", name("pool"), {input.name}), input.channels, 0};
    if (cfg.kind == "yolo") {
      yolo(cfg, input);
    } else if (cfg.kind != "dropout") {
      cfg.refuse("", "this kind of layer is not supported; export the model to ONNX");
    }
    return input;
  }

  DarknetFeature convolution(const CfgSection& cfg, const DarknetFeature& input) {
    const std::int64_t filters = cfg.integer("filters", 1);
    const std::int64_t size = cfg.integer("size", 1);
    const std::int64_t stride = cfg.integer("stride", 1);
    const std::int64_t groups = cfg.integer("groups", 1);
    const std::int64_t dilation = size == 1 ? 1 : cfg.integer("dilation", 1);
    const std::int64_t pad =
        dilation * (cfg.integer("pad", 0, 0) != 0 ? size / 2 : cfg.integer("padding", 0, 0));
    for (const char* key :
         {"antialiasing", "binary", "xnor", "share_index", "stride_x", "stride_y"}) {
      if (cfg.text(key, "0") != "0") cfg.refuse(key, fmt::format("{} is not supported", key));
    }
    if (input.channels % groups != 0 || filters % groups != 0)
      cfg.refuse("groups", fmt::format("{} groups do not divide {} channels and {} filters", groups,
                                       input.channels, filters));
    const Ints sizes = {filters, input.channels / groups, size, size};
    const double inputs = static_cast<double>(sizes[1]) * static_cast<double>(size * size);
    const bool normalizes = cfg.integer("batch_normalize", 0, 0) != 0;
    weight_count_ += (inputs + (normalizes ? 4 : 1)) * static_cast<double>(filters);
    if (weight_count_ > kMostWeights) cfg.refuse("", "the model grows past the limit of 2 GB");

    const bool trained = !weights_.ended();
    ++convolutions_;
    trained_ += trained ? 1 : 0;
    const auto per_filter = [&](std::string_view part, double initial) {
      return trained ? builder_.constant(name(part), weights_.take({filters}, cfg))
                     : untrained(part, [=] { return at::full({filters}, initial); });
    };
    const std::string offset = per_filter(normalizes ? "bn.bias" : "conv.bias", 0);
    const Names statistics =
        normalizes ? Names{per_filter("bn.weight", 1), per_filter("bn.running_mean", 0),
                           per_filter("bn.running_var", 1)}
                   : Names{};
    const auto draw_filters = [=, key = key_.with(convolutions_)] {
      return normal_tensor(sizes, std::sqrt(1 / inputs), key);
    };
    Names inputs_of_conv = {
        input.name, trained ? builder_.constant(name("conv.weight"), weights_.take(sizes, cfg))
                            : untrained("conv.weight", draw_filters)};
    if (!normalizes) inputs_of_conv.push_back(offset);
    std::string sums = builder_.node("Conv", name("conv"), inputs_of_conv,
                                     {{"kernel_shape", Ints(2, size)},
                                      {"strides", Ints(2, stride)},
                                      {"pads", Ints(4, pad)},
                                      {"dilations", Ints(2, dilation)},
                                      {"group", groups}});
    if (normalizes)
      sums = builder_.node("BatchNormalization", name("bn"),
                           {sums, statistics[0], offset, statistics[1], statistics[2]});
    return {sums, filters, input.stride * static_cast<double>(stride)};
  }

  DarknetFeature activated(const CfgSection& cfg, DarknetFeature feature,
                           const std::string& fallback) {
    static const std::map<std::string, const char*> plain = {
        {"relu", "Relu"}, {"logistic", "Sigmoid"}, {"tanh", "Tanh"}, {"mish", "Mish"}};
    const std::string kind = cfg.text("activation", fallback);
    std::string& tensor = feature.name;
    if (plain.contains(kind)) {
      tensor = builder_.node(plain.at(kind), name(kind), {tensor});
    } else if (kind == "leaky") {
      tensor = builder_.node("LeakyRelu", name(kind), {tensor}, {{"alpha", 0.1F}});
    } else if (kind == "swish" || kind == "silu") {
      tensor = builder_.node("Mul", name(kind),
                             {tensor, builder_.node("Sigmoid", name("gate"), {tensor})});
    } else if (kind == "relu6") {
      tensor = builder_.node("Clip", name(kind),
                             {tensor, builder_.constant(name("min"), at::scalar_tensor(0)),
                              builder_.constant(name("max"), at::scalar_tensor(6))});
    } else if (kind != "linear") {
      cfg.refuse("activation", fmt::format("activation '{}' is not supported", kind));
    }
    return feature;
  }

  [[nodiscard]] std::vector<DarknetFeature> earlier(const CfgSection& cfg,
                                                    const std::string& key) const {
    std::vector<DarknetFeature> features;
    for (const double number : cfg.numbers(key)) {
      const std::int64_t index = std::llround(number) + (number < 0 ? std::ssize(layers_) : 0);
      if (index < 0 || index >= std::ssize(layers_))
        cfg.refuse(key, fmt::format("there is no layer {} before this one", number));
      features.push_back(layers_[index]);
    }
    if (features.empty()) cfg.refuse(key, fmt::format("{} is missing", key));
    return features;
  }

  DarknetFeature combined(const CfgSection& cfg, std::string_view op, DarknetFeature feature) {
    if (cfg.text("weights_type", "none") != "none")
      cfg.refuse("weights_type", "weights_type is not supported");
    for (const DarknetFeature& other : earlier(cfg, "from")) {
      if (other.channels != feature.channels ||
          (other.stride != feature.stride && feature.stride != 0))
        cfg.refuse("from", "the two layers differ in size or channels");
      feature = {builder_.node(op, name(cfg.kind), {feature.name, other.name}), other.channels,
                 other.stride};
    }
    return feature;
  }

  DarknetFeature route(const CfgSection& cfg) {
    const std::vector<DarknetFeature> features = earlier(cfg, "layers");
    const std::int64_t groups = cfg.integer("groups", 1);
    const std::int64_t group = cfg.integer("group_id", 0, 0);
    Names parts;
    std::int64_t channels = 0;
    for (const DarknetFeature& feature : features) {
      if (feature.stride != features[0].stride) cfg.refuse("layers", "the layers differ in size");
      if (group >= groups || feature.channels % groups != 0)
        cfg.refuse("groups", "there is no such group of channels");
      const std::int64_t width = feature.channels / groups;
      const auto integer = [&](const char* part, std::int64_t value) {
        return builder_.constant(name(part), int_tensor({value}));
      };
      parts.push_back(
          groups == 1 ? feature.name
                      : builder_.node("Slice", name("group"),
                                      {feature.name, integer("start", group * width),
                                       integer("end", (group + 1) * width), integer("axis", 1)}));
      channels += width;
    }
    return {parts.size() == 1
                ? parts[0]
                : builder_.node("Concat", name("route"), parts, {{"axis", std::int64_t{1}}}),
            channels, features[0].stride};
  }

  DarknetFeature max_pool(const CfgSection& cfg, const DarknetFeature& input) {
    if (cfg.text("maxpool_depth", "0") != "0")
      cfg.refuse("maxpool_depth", "maxpool_depth is not supported");
    const std::int64_t stride = cfg.integer("stride", 1);
    const std::int64_t size = cfg.integer("size", stride);
    // Sides are multiples of the stride, so such windows never reach their padding.
    const std::int64_t padding = cfg.integer("padding", size == 2 && stride == 2 ? 0 : size - 1, 0);
    const std::int64_t before = padding / 2;
    return {builder_.node("MaxPool", name("pool"), {input.name},
                          {{"kernel_shape", Ints(2, size)},
                           {"strides", Ints(2, stride)},
                           {"pads", Ints{before, before, padding - before, padding - before}}}),
            input.channels, input.stride * static_cast<double>(stride)};
  }

  DarknetFeature upsample(const CfgSection& cfg, const DarknetFeature& input) {
    const auto factor = static_cast<float>(cfg.integer("stride", 2));
    const std::string scales =
        builder_.constant(name("scales"), at::tensor({1.0F, 1.0F, factor, factor}));
    return {builder_.node("Resize", name("upsample"), {input.name, "", scales},
                          {{"mode", "nearest"},
                           {"nearest_mode", "floor"},
                           {"coordinate_transformation_mode", "asymmetric"}}),
            input.channels, input.stride / factor};
  }

  void yolo(const CfgSection& cfg, const DarknetFeature& input) {
    const std::vector<double> all = cfg.numbers("anchors");
    const std::vector<double> scale = cfg.numbers("scale_x_y");
    Grid grid{input.stride, cfg.numbers("mask").empty() ? all : std::vector<double>{},
              scale.empty() ? 1 : scale[0], cfg.integer("classes", 20),
              cfg.integer("new_coords", 0, 0) != 0};
    for (const double number : cfg.numbers("mask")) {
      const std::int64_t first = 2 * std::llround(number);
      if (first < 0 || first + 1 >= std::ssize(all))
        cfg.refuse("mask", fmt::format("there is no anchor {}", number));
      grid.anchors.insert(grid.anchors.end(), {all[first], all[first + 1]});
    }
    if (const std::int64_t needed = std::ssize(grid.anchors) / 2 * (5 + grid.classes);
        needed != input.channels) {
      cfg.refuse(
          "classes",
          fmt::format("{} anchor(s) and {} classes need filters={} in the layer before, not {}",
                      grid.anchors.size() / 2, grid.classes, needed, input.channels));
    }
    for (const Grid& other : grids_) {
      if (other.classes != grid.classes || other.anchors.size() != grid.anchors.size() ||
          other.stride == grid.stride)
        cfg.refuse(
            "", "all [yolo] layers need as many classes and anchors, on grids of different sizes");
    }
    grids_.push_back(grid);
    graph_.outputs.push_back(
        {input.name, at::kFloat, std::vector<Dimension>{{-1, "N"}, {input.channels}, {}, {}}});
  }

  void describe_head() {
    std::ranges::sort(grids_, {}, &Grid::stride);
    std::vector<double> anchors;
    std::vector<double> scales;
    for (const Grid& grid : grids_) {
      anchors.insert(anchors.end(), grid.anchors.begin(), grid.anchors.end());
      scales.push_back(grid.scale);
    }
    graph_.metadata = {
        {"bitflock.detect.head", grids_[0].squares_sizes ? "yolov5" : "yolov3"},
        {"bitflock.detect.anchors", fmt::format("[{}]", fmt::join(anchors, ","))},
        {"bitflock.detect.grid_scale", fmt::format("[{}]", fmt::join(scales, ","))},
        {kSizeStepKey,
         fmt::format("{:.0f}", std::ranges::max(layers_, {}, &DarknetFeature::stride).stride)}};
    if (trained_ < convolutions_) graph_.metadata[kTrainedLayersKey] = std::to_string(trained_);
  }

  Graph& graph_;
  Builder builder_;
  Weights weights_;
  Key key_;
  std::vector<DarknetFeature> layers_;
  std::vector<Grid> grids_;
  std::map<std::string, Draw> untrained_;
  std::int64_t convolutions_ = 0;
  std::int64_t trained_ = 0;
  double weight_count_ = 0;
};

}  // namespace

Graph build_darknet(const std::vector<CfgSection>& cfg, std::string_view weights,
                    const std::string& weights_name, Key key) {
  const CfgSection& net = cfg.front();
  Graph graph{.name = "darknet"};
  graph.inputs = {{"images", at::kFloat,
                   std::vector<Dimension>{{-1, "N"}, {net.integer("channels", 3)}, {}, {}}}};
  DarknetBuilder(graph, Weights(weights, weights_name), key).build(cfg);
  graph.metadata["bitflock.data.size"] = fmt::format("[{},{}]", net.integer("height", std::nullopt),
                                                     net.integer("width", std::nullopt));
  prune(graph);
  return graph;
}

}  // namespace bitflock
