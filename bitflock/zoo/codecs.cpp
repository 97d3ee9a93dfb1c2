#include "bitflock/zoo/codecs.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "bitflock/base/digest.h"
#include "bitflock/codec/distributions.h"
#include "bitflock/codec/tables.h"
#include "bitflock/zoo/codec_network.h"

namespace bitflock {
namespace {

constexpr std::string_view kFirstWeights = "g_a.0.weight";

// The latents start out large, so that they stand out from their noise.
at::Tensor fresh_filters(const std::string& name, const Ints& sizes, Key key) {
  constexpr double kGain = 0.6;
  constexpr double kLatentGain = 8;
  const bool transposed = name.starts_with("g_s.") || (name.starts_with("h_s.") && sizes[2] == 5);
  const auto inputs =
      static_cast<double>((transposed ? sizes[0] : 4 * sizes[1]) * sizes[2] * sizes[3]) / 4;
  double deviation = kGain / std::sqrt(inputs);
  if (name == "g_a.6.weight") deviation *= kLatentGain;
  if (name == "g_s.0.weight") deviation /= kLatentGain;
  return normal_tensor(sizes, deviation, key);
}

at::Tensor fresh(const std::string& name, const Ints& sizes, Key key) {
  constexpr double kFirstSpread = 10;  // of the bottleneck's distributions
  constexpr double kGray = 0.45;
  if (name.ends_with(".weight")) return fresh_filters(name, sizes, key);
  if (name.ends_with(".beta")) return at::full(sizes, 1.0F);
  if (name.ends_with(".gamma")) return (at::eye(sizes[0]) * 0.1 + kGdnPedestal).sqrt();
  if (name == kQuantiles)
    return (at::tensor({-1.0F, 0.0F, 1.0F}) * kFirstSpread).repeat({sizes[0], 1, 1});
  if (name.starts_with("entropy_bottleneck.biases")) return normal_tensor(sizes, 0.3, key);
  if (name.starts_with("entropy_bottleneck.matrices")) {
    const double slope =
        std::pow(kFirstSpread, -1.0 / kBottleneckLayers) / static_cast<double>(sizes[1]);
    return at::full(sizes, std::log(std::expm1(slope)), at::kFloat);
  }
  return at::full(sizes, name == "g_s.6.bias" ? kGray : 0, at::kFloat);
}

// CompressAI has spelled the bottleneck's weights in three ways.
std::string current_name(const std::string& name) {
  static const std::regex old_name(R"(entropy_bottleneck\._(matri|bias|factor)[a-z]*\.?(\d))");
  static const std::map<std::string, std::string> plurals = {
      {"matri", "matrices"}, {"bias", "biases"}, {"factor", "factors"}};
  constexpr std::size_t kLongest = 64;
  std::smatch parts;
  if (name.size() > kLongest || !std::regex_match(name, parts, old_name)) return name;
  return fmt::format("entropy_bottleneck.{}.{}", plurals.at(parts[1]), parts[2].str());
}

Graph assemble_from(const Graph& weights, CodecKind kind, bool for_training) {
  const at::Tensor& last = codec_weights(weights, "g_a.6.weight", 4);
  if (std::max(last.size(0), last.size(1)) > kMostCodecChannels)
    throw InputError("a codec has at most {} channels", kMostCodecChannels);
  return assemble_codec(kind, {last.size(1), last.size(0)}, for_training,
                        [&](const std::string& name, const Ints& sizes) {
                          const at::Tensor& values =
                              codec_weights(weights, name, std::ssize(sizes));
                          if (values.sizes() != sizes)
                            throw InputError("the codec's weights '{}' are {}, not {}", name,
                                             values.sizes().vec(), sizes);
                          return values.contiguous();
                        });
}

CodecKind kind_of(const NamedTensors& tensors) {
  if (tensors.contains("context_prediction.weight")) return CodecKind::context;
  if (!tensors.contains("h_s.4.bias") || !tensors.contains("g_a.6.bias"))
    return CodecKind::factorized;
  return tensors.at("h_s.4.bias").numel() == tensors.at("g_a.6.bias").numel()
             ? CodecKind::hyperprior
             : CodecKind::mean;
}

}  // namespace

CodecWidths usual_widths(CodecKind kind, std::int64_t quality) {
  if (quality > (kind < CodecKind::mean ? 5 : 4)) return {192, 320};
  return {kind == CodecKind::context ? 192 : 128, 192};
}

Graph build_codec(CodecKind kind, CodecWidths widths, Key key) {
  Graph graph =
      assemble_codec(kind, widths, false, [&](const std::string& name, const Ints& sizes) {
        return fresh(name, sizes,
                     key.with(static_cast<std::int64_t>(std::stoull(digest(name), nullptr, 16))));
      });
  // The first layer starts out blind to plain gray, which the last one adds back.
  graph.initializers["g_a.0.bias"] = graph.initializers.at("g_a.0.weight").sum({1, 2, 3}) *
                                     -graph.initializers.at("g_s.6.bias")[0];
  return graph;
}

std::optional<Graph> import_codec(const NamedTensors& tensors) {
  // Checkpoints put such words as "state_dict.module." in front.
  const auto first = std::ranges::find_if(
      tensors, [](const auto& entry) { return entry.first.ends_with(kFirstWeights); });
  if (first == tensors.end()) return std::nullopt;
  const std::string prefix = first->first.substr(0, first->first.size() - kFirstWeights.size());
  Graph weights;
  for (const auto& [name, value] : tensors) {
    if (name.starts_with(prefix))
      weights.initializers[current_name(name.substr(prefix.size()))] = value;
  }
  return with_tables(assemble_from(weights, kind_of(weights.initializers), false));
}

Graph training_form(const Graph& codec) { return assemble_from(codec, codec_kind(codec), true); }

Names codec_parameters(const Graph& codec) {
  Names names;
  for (const auto& [name, value] : training_form(codec).initializers) {
    if (name.find('.') != std::string::npos && name != kQuantiles) names.push_back(name);
  }
  return names;
}

}  // namespace bitflock
