// He et al.'s ResNets and Sandler et al.'s MobileNetV2, under torchvision's names.

#include "bitflock/zoo/network.h"

namespace bitflock {
namespace {

Feature residual_block(Network& net, const Feature& input, const std::string& prefix,
                       const std::vector<Filters>& layers) {
  Feature feature = input;
  std::int64_t stride = 1;
  for (std::size_t number = 1; number <= layers.size(); ++number) {
    const auto name = [&](const char* kind) { return fmt::format("{}{}{}", prefix, kind, number); };
    feature = net.norm(net.conv(feature, name("conv"), layers[number - 1]), name("bn"));
    if (number < layers.size()) feature = net.apply("Relu", feature, name("relu"));
    stride *= layers[number - 1].stride;
  }
  Feature shortcut = input;
  if (feature.channels != input.channels) {
    shortcut = net.norm(net.conv(input, prefix + "downsample.0", {feature.channels, 1, stride}),
                        prefix + "downsample.1");
  }
  return net.apply("Relu", net.apply("Add", feature, prefix + "add", {shortcut.name}),
                   prefix + "relu");
}

Encoded add_resnet(Network& net, const std::array<int, 4>& blocks, bool bottlenecks) {
  Feature feature = net.norm(net.conv(net.input(), "conv1", {64, 7, 2}), "bn1");
  feature =
      net.apply("MaxPool", net.apply("Relu", feature, "relu"), "maxpool", {},
                {{"kernel_shape", Ints{3, 3}}, {"pads", Ints(4, 1)}, {"strides", Ints{2, 2}}});
  feature = {feature.name, feature.channels, (feature.height + 1) / 2, (feature.width + 1) / 2, 4};
  Feature early;
  for (int stage = 0; stage < 4; ++stage) {
    for (int block = 0; block < blocks[stage]; ++block) {
      const std::int64_t width = std::int64_t{64} << stage;
      const Filters wide = {width, 3, stage > 0 && block == 0 ? 2 : 1};
      feature = residual_block(net, feature, fmt::format("layer{}.{}.", stage + 1, block),
                               bottlenecks ? std::vector<Filters>{{width}, wide, {4 * width}}
                                           : std::vector<Filters>{wide, {width, 3}});
    }
    if (stage == 0) early = feature;
  }
  return {early, feature};
}

Feature conv_norm_relu6(Network& net, const Feature& input, const std::string& name,
                        Filters filters) {
  return net.relu6(net.norm(net.conv(input, name + ".0", filters), name + ".1"), name + ".2");
}

Feature inverted_block(Network& net, const Feature& input, int number, std::int64_t channels,
                       std::int64_t stride) {
  constexpr std::int64_t kExpansion = 6;
  int part = 0;
  const auto next_name = [&] { return fmt::format("features.{}.conv.{}", number, part++); };
  Feature feature = input;
  if (number > 1) feature = conv_norm_relu6(net, input, next_name(), {kExpansion * input.channels});
  feature = conv_norm_relu6(net, feature, next_name(), {feature.channels, 3, stride, true});
  feature = net.conv(feature, next_name(), {channels});
  feature = net.norm(feature, next_name());
  if (channels != input.channels) return feature;
  return net.apply("Add", feature, fmt::format("features.{}.add", number), {input.name});
}

Encoded add_mobilenet(Network& net) {
  Feature feature = conv_norm_relu6(net, net.input(), "features.0", {32, 3, 2});
  Feature early;
  int number = 1;
  for (const auto& [blocks, channels, stride] : kMobileNetStages) {
    for (int block = 0; block < blocks; ++block)
      feature = inverted_block(net, feature, number++, channels, block == 0 ? stride : 1);
    if (feature.stride == 4) early = feature;
  }
  return {early, feature};
}

}  // namespace

Encoded add_encoder(Network& net, const std::string& name) {
  if (name == "mobilenetv2") return add_mobilenet(net);
  return name == "resnet18" ? add_resnet(net, {2, 2, 2, 2}, false)
                            : add_resnet(net, {3, 4, 6, 3}, true);
}

Graph build_imagenet_classifier(const ZooRequest& request) {
  Network net(request.encoder, request);
  const Feature last = add_encoder(net, request.encoder).last;
  if (request.encoder == "mobilenetv2") {
    net.add_classifier(conv_norm_relu6(net, last, "features.18", {1280}), "classifier.1");
  } else {
    net.add_classifier(last, "fc");
  }
  return net.graph();
}

}  // namespace bitflock
