#include "bitflock/zoo/codec_network.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <cmath>
#include <numbers>
#include <ranges>

#include "bitflock/codec/distributions.h"
#include "bitflock/exec/coding_ops.h"

namespace bitflock {
namespace {

constexpr float kLeastLikelihood = 1e-9F;

struct Map {
  std::string name;
  std::int64_t channels;
};

class CodecNetwork {
 public:
  CodecNetwork(CodecKind kind, CodecWidths widths, bool for_training, const WeightSource& source)
      : kind_(kind),
        inner_(widths.inner),
        latents_(widths.latents),
        for_training_(for_training),
        source_(source) {}

  Graph build() {
    CodecCuts cuts;
    add_port(graph_.inputs, {cuts.image, 3}, "");
    if (for_training_) graph_.inputs.push_back({kKeys, at::kLong});
    const Map y = named(transform({cuts.image, 3}, false), cuts.latents);
    Map rounded = y;
    Names likelihoods;
    if (kind_ == CodecKind::factorized) {
      cuts.hyperlatents.clear();
      rounded = named(around_medians(y), cuts.rounded);
      likelihoods = {bottleneck(rounded)};
    } else {
      const Map z = around_medians(named(hyper_analysis(y), cuts.hyperlatents));
      likelihoods = {"", bottleneck(z)};
      std::tie(rounded.name, likelihoods[0]) = conditional(y, hyper_synthesis(z));
      rounded = named(rounded, cuts.rounded);
    }
    add_port(graph_.outputs, named(transform(rounded, true), cuts.reconstruction), "");
    add_port(graph_.outputs, named({likelihoods[0], latents_}, "y_likelihoods"), "y_");
    if (likelihoods.size() > 1)
      add_port(graph_.outputs, named({likelihoods[1], inner_}, "z_likelihoods"), "z_");
    graph_.name = graph_.metadata[kCodecKey] = kCodecNames.at(static_cast<std::size_t>(kind_));
    graph_.metadata[kCutsKey] = cuts.text();
    return graph_;
  }

 private:
  static constexpr const char* kKeys = "keys";

  static void add_port(std::vector<Port>& ports, const Map& map, const std::string& prefix) {
    ports.push_back(
        {map.name,
         at::kFloat,
         {{{-1, "N"}, {map.channels}, {-1, prefix + "height"}, {-1, prefix + "width"}}}});
  }

  Map named(const Map& map, const std::string& name) {
    rename_tensor(graph_, map.name, name);
    return {name, map.channels};
  }

  std::string op(std::string_view type, Names inputs, Attributes attributes = {}) {
    return builder_.node(type, fmt::format("t{}", graph_.nodes.size()), std::move(inputs),
                         std::move(attributes));
  }
  std::string constant(at::Tensor value) {
    return builder_.constant(fmt::format("c{}", graph_.initializers.size()), std::move(value));
  }
  std::string number(double value) {
    std::string& name = numbers_[value];
    if (name.empty()) name = constant(at::scalar_tensor(value, at::kFloat));
    return name;
  }
  std::string reshaped(const std::string& x, const Ints& sizes) {
    return op("Reshape", {x, constant(int_tensor(sizes))});
  }
  std::string parameter(const std::string& name, const Ints& sizes) {
    return graph_.initializers.contains(name) ? name
                                              : builder_.constant(name, source_(name, sizes));
  }

  std::string at_least(const std::string& x, float bound) {
    return for_training_ ? op(kLowerBound, {x}, {{"bound", bound}}) : op("Max", {x, number(bound)});
  }
  std::string quantized(const std::string& x) {
    return for_training_ ? op(kNoise, {x, kKeys}, {{"stream", streams_++}}) : op("Round", {x});
  }

  Map layer(std::string_view type, const std::string& name, Names inputs, std::int64_t filters,
            std::int64_t side, std::int64_t stride) {
    Attributes window = {{"pads", Ints(4, side / 2)}, {"strides", Ints(2, stride)}};
    if (type == "ConvTranspose") window["output_padding"] = Ints{1, 1};
    Map result{op(type, std::move(inputs), std::move(window)), filters};
    graph_.nodes.back().name = name;
    return result;
  }

  Map conv(const Map& x, const std::string& name, std::int64_t filters, std::int64_t side = 5,
           std::int64_t stride = 2) {
    return layer("Conv", name,
                 {x.name, parameter(name + ".weight", {filters, x.channels, side, side}),
                  parameter(name + ".bias", {filters})},
                 filters, side, stride);
  }

  Map deconv(const Map& x, const std::string& name, std::int64_t filters) {
    const std::string weights = parameter(name + ".weight", {x.channels, filters, 5, 5});
    const std::string bias = parameter(name + ".bias", {filters});
    if (for_training_ && filters <= 4) return by_phases(x, name, filters);
    return layer("ConvTranspose", name, {x.name, weights, bias}, filters, 5, 2);
  }

  // So few filters would leave most of each vector idle. A 3x3 layer gives all four phases at once.
  Map by_phases(const Map& x, const std::string& name, std::int64_t filters) {
    const Ints sizes = {4 * filters, x.channels, 3, 3};
    Ints places;
    std::vector<float> used;
    for (std::int64_t i = 0; i < sizes[0] * x.channels * 9; ++i) {
      const std::int64_t output = i / 9 / x.channels;
      const std::int64_t row = 4 + output / filters / 2 - 2 * (i / 3 % 3);
      const std::int64_t column = 4 + output / filters % 2 - 2 * (i % 3);
      const bool inside = row < 5 && column < 5;
      used.push_back(inside ? 1 : 0);
      places.push_back(
          inside ? (i / 9 % x.channels * filters + output % filters) * 25 + row * 5 + column : 0);
    }
    const std::string picked =
        op("Gather",
           {reshaped(name + ".weight", {x.channels * filters * 25}), constant(int_tensor(places))});
    const std::string weights = reshaped(op("Mul", {picked, constant(at::tensor(used))}), sizes);
    const std::string bias =
        op("Gather", {name + ".bias", constant(at::arange(sizes[0]).remainder(filters))});
    const Map phases = layer("Conv", name, {x.name, weights, bias}, sizes[0], 3, 1);
    return {op("DepthToSpace", {phases.name}, {{"blocksize", std::int64_t{2}}}), filters};
  }

  Map gdn(const Map& x, const std::string& name, bool inverse) {
    const auto value = [&](const std::string& stored, float least) {
      const std::string root = at_least(stored, std::sqrt(least + kGdnPedestal));
      return op("Sub", {op("Mul", {root, root}), number(kGdnPedestal)});
    };
    const std::string beta = value(parameter(name + ".beta", {x.channels}), 1e-6F);
    const std::string gamma =
        reshaped(value(parameter(name + ".gamma", {x.channels, x.channels}), 0),
                 {x.channels, x.channels, 1, 1});
    const std::string norm = op("Conv", {op("Mul", {x.name, x.name}), gamma, beta});
    graph_.nodes.back().name = name;
    return {op(inverse ? "Mul" : "Div", {x.name, op("Sqrt", {norm})}), x.channels};
  }

  Map transform(Map x, bool synthesis) {
    const auto name = [&](int index) {
      return fmt::format("{}.{}", synthesis ? "g_s" : "g_a", index);
    };
    for (int index = 0; index < 6; index += 2)
      x = gdn(synthesis ? deconv(x, name(index), inner_) : conv(x, name(index), inner_),
              name(index + 1), synthesis);
    return synthesis ? deconv(x, name(6), 3) : conv(x, name(6), latents_);
  }

  Map rectified(const Map& x) {
    return {op(kind_ == CodecKind::hyperprior ? "Relu" : "LeakyRelu", {x.name}), x.channels};
  }

  Map hyper_analysis(Map y) {
    if (kind_ == CodecKind::hyperprior) y.name = op("Abs", {y.name});
    return conv(rectified(conv(rectified(conv(y, "h_a.0", inner_, 3, 1)), "h_a.2", inner_)),
                "h_a.4", inner_);
  }

  Map hyper_synthesis(Map z) {
    const bool scales_only = kind_ == CodecKind::hyperprior;
    z = rectified(deconv(z, "h_s.0", scales_only ? inner_ : latents_));
    z = rectified(deconv(z, "h_s.2", scales_only ? inner_ : latents_ * 3 / 2));
    z = conv(z, "h_s.4", scales_only ? latents_ : 2 * latents_, 3, 1);
    return scales_only ? rectified(z) : z;
  }

  Map with_context(const Map& prior, const std::string& rounded) {
    const std::string name = "context_prediction";
    const std::string earlier = constant((at::arange(25) < 12).to(at::kFloat).view({5, 5}));
    const std::string weights =
        op("Mul", {parameter(name + ".weight", {2 * latents_, latents_, 5, 5}), earlier});
    const Map context =
        layer("Conv", name, {rounded, weights, parameter(name + ".bias", {2 * latents_})},
              2 * latents_, 5, 1);
    Map x{op("Concat", {prior.name, context.name}, {{"axis", std::int64_t{1}}}), 4 * latents_};
    x = rectified(conv(x, "entropy_parameters.0", latents_ * 10 / 3, 1, 1));
    x = rectified(conv(x, "entropy_parameters.2", latents_ * 8 / 3, 1, 1));
    return conv(x, "entropy_parameters.4", 2 * latents_, 1, 1);
  }

  std::string channels_of(const std::string& x, std::int64_t first, std::int64_t end,
                          std::int64_t axis = 1) {
    return op("Slice", {x, constant(int_tensor({first})), constant(int_tensor({end})),
                        constant(int_tensor({axis}))});
  }

  // The rounded latents, and their likelihoods.
  std::pair<std::string, std::string> conditional(const Map& y, Map parameters) {
    if (kind_ == CodecKind::hyperprior) {
      const std::string rounded = quantized(y.name);
      return {rounded, gaussian(rounded, parameters.name)};
    }
    std::string rounded;
    if (kind_ == CodecKind::context)
      parameters = with_context(parameters, rounded = quantized(y.name));
    const std::string means = channels_of(parameters.name, latents_, 2 * latents_);
    const std::string residuals = quantized(op("Sub", {y.name, means}));
    if (rounded.empty()) rounded = op("Add", {residuals, means});
    return {rounded, gaussian(residuals, channels_of(parameters.name, 0, latents_))};
  }

  std::string erfc(const std::string& x) {
    if (for_training_) return op(kErfc, {x});
    const std::string t = op("Div", {number(2), op("Add", {op("Abs", {x}), number(2)})});
    std::string sum = number(kErfcPolynomial.back());
    for (const double coefficient : kErfcPolynomial | std::views::reverse | std::views::drop(1))
      sum = op("Add", {op("Mul", {sum, t}), number(coefficient)});
    const std::string tail = op("Mul", {t, op("Exp", {op("Sub", {sum, op("Mul", {x, x})})})});
    return op("Where", {op("Less", {x, number(0)}), op("Sub", {number(2), tail}), tail});
  }

  std::string gaussian(const std::string& residuals, const std::string& scales) {
    const std::string distances = op("Abs", {residuals});
    const std::string widths =
        op("Mul", {at_least(scales, kLeastScale), number(std::numbers::sqrt2)});
    const auto beyond = [&](double shift) {
      return erfc(op("Div", {op("Add", {distances, number(shift)}), widths}));
    };
    return at_least(op("Mul", {op("Sub", {beyond(-0.5), beyond(0.5)}), number(0.5)}),
                    kLeastLikelihood);
  }

  Map around_medians(const Map& x) {
    const std::string quantiles = parameter(kQuantiles, {x.channels, 1, 3});
    if (for_training_) return {quantized(x.name), x.channels};
    const std::string medians = channels_of(quantiles, 1, 2, 2);
    return {op("Add", {quantized(op("Sub", {x.name, medians})), medians}), x.channels};
  }

  // Each channel's small network takes both ends of all its intervals as one row.
  std::string bottleneck(const Map& x) {
    const Attributes swap = {{"perm", Ints{1, 0, 2, 3}}};
    const std::string by_channel = op("Transpose", {x.name}, swap);
    const std::string ends = constant(at::tensor({0.5F, -0.5F}).view({2, 1}));
    std::string logits =
        reshaped(op("Add", {reshaped(by_channel, {x.channels, 1, -1}), ends}), {x.channels, 1, -1});
    for (int index = 0; index < kBottleneckLayers; ++index) {
      const bool last = index + 1 == kBottleneckLayers;
      const auto weights = [&](const char* kind, std::int64_t columns) {
        return parameter(fmt::format("entropy_bottleneck.{}.{}", kind, index),
                         {x.channels, last ? 1 : 3, columns});
      };
      logits = op("MatMul", {op("Softplus", {weights("matrices", index == 0 ? 1 : 3)}), logits});
      logits = op("Add", {logits, weights("biases", 1)});
      if (!last)
        logits =
            op("Add",
               {logits, op("Mul", {op("Tanh", {weights("factors", 1)}), op("Tanh", {logits})})});
    }
    const std::string below = reshaped(op("Sigmoid", {logits}), {x.channels, 2, -1});
    const std::string masses = op("Sub", {channels_of(below, 0, 1), channels_of(below, 1, 2)});
    return at_least(op("Transpose", {op("Reshape", {masses, op("Shape", {by_channel})})}, swap),
                    kLeastLikelihood);
  }

  CodecKind kind_;
  std::int64_t inner_;
  std::int64_t latents_;
  bool for_training_;
  const WeightSource& source_;
  Graph graph_;
  Builder builder_{graph_};
  std::map<double, std::string> numbers_;
  std::int64_t streams_ = 0;
};

}  // namespace

Graph assemble_codec(CodecKind kind, CodecWidths widths, bool for_training,
                     const WeightSource& source) {
  return CodecNetwork(kind, widths, for_training, source).build();
}

}  // namespace bitflock
