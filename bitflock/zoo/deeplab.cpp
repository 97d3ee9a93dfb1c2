// DeepLabV3+ in the form that TI calls Lite: separable convolutions, and no pooling over the whole
// image. Each head has a decoder of its own.

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "bitflock/zoo/network.h"

namespace bitflock {
namespace {

constexpr std::int64_t kCoarsestStride = 16;
constexpr std::int64_t kBranchChannels = 96;
constexpr std::int64_t kChannels = 128;
constexpr std::int64_t kEarlyChannels = 48;

Feature unit(Network& net, const Feature& input, const std::string& name, Filters filters) {
  return net.apply("Relu", net.norm(net.conv(input, name + ".conv", filters), name + ".bn"),
                   name + ".relu");
}

Feature separable(Network& net, Feature input, const std::string& name, std::int64_t channels,
                  std::int64_t dilation) {
  input.dilation = dilation;
  return unit(net, unit(net, input, name + ".depthwise", {input.channels, 3, 1, true}),
              name + ".pointwise", {channels});
}

Feature joined(Network& net, const std::vector<Feature>& parts, const std::string& name) {
  Feature all = parts[0];
  Names others;
  for (const Feature& part : std::span(parts).subspan(1)) {
    others.push_back(part.name);
    all.channels += part.channels;
  }
  return net.apply("Concat", all, name, others, {{"axis", std::int64_t{1}}});
}

// By scales, so that the batch stays free. A runtime rounds the size down.
Feature enlarged(Network& net, const Feature& input, const Feature& like, const std::string& name) {
  const auto scale = [](std::int64_t from, std::int64_t to) {
    const float nearest = static_cast<float>(to) / static_cast<float>(from);
    const bool reaches = double{nearest} * static_cast<double>(from) >= static_cast<double>(to);
    return reaches ? nearest : std::nextafter(nearest, INFINITY);
  };
  const std::vector<float> scales = {1, 1, scale(input.height, like.height),
                                     scale(input.width, like.width)};
  const Feature output =
      net.apply("Resize", input, name, {"", net.constant(name + ".scales", at::tensor(scales))},
                {{"mode", std::string("linear")}});
  return {output.name, input.channels, like.height, like.width, like.stride};
}

Feature pyramid(Network& net, const Feature& input, const std::string& name) {
  // The usual rates of 6, 12 and 18 are for a side of 33; on fewer pixels they would see padding.
  const std::int64_t rate = std::clamp<std::int64_t>(std::min(input.height, input.width) / 5, 1, 6);
  std::vector branches = {unit(net, input, name + ".0", {kBranchChannels})};
  for (int branch = 1; branch <= 3; ++branch) {
    branches.push_back(
        separable(net, input, fmt::format("{}.{}", name, branch), kBranchChannels, branch * rate));
  }
  return unit(net, joined(net, branches, name + ".concat"), name + ".project", {kChannels});
}

void add_decoder(Network& net, const Encoded& encoded, const ZooHead& head) {
  const std::string name = "decoder." + head.name;
  const Feature context =
      enlarged(net, pyramid(net, encoded.last, name + ".pyramid"), encoded.early, name + ".up");
  const Feature detail = unit(net, encoded.early, name + ".early", {kEarlyChannels});
  Feature feature =
      separable(net, joined(net, {context, detail}, name + ".concat"), name + ".mix", kChannels, 1);
  feature = unit(net, feature, name + ".refine", {kChannels, 3, 1, true});
  feature = net.last_conv(feature, name + ".predict", head.channels, head.typical != 0 ? 1 : 0);
  if (head.typical != 0) {
    const at::Tensor units = at::full({head.channels, 1, 1}, head.typical, at::kFloat);
    feature = net.apply("Mul", feature, name + ".scale", {net.constant(name + ".units", units)});
  }
  net.add_output(enlarged(net, feature, net.input(), head.name));
}

}  // namespace

Graph build_deeplabv3lite(const ZooRequest& request) {
  Network net("deeplabv3lite", request, kCoarsestStride);
  const Encoded encoded = add_encoder(net, request.encoder);
  net.leave_encoder();
  for (const ZooHead& head : request.heads) add_decoder(net, encoded, head);
  return net.graph();
}

}  // namespace bitflock
