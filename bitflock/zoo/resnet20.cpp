#include "bitflock/zoo/network.h"

namespace bitflock {
namespace {

Feature conv_norm(Network& net, const Feature& input, const std::string& prefix, int number,
                  Filters filters) {
  return net.norm(net.conv(input, fmt::format("{}conv{}", prefix, number), filters),
                  fmt::format("{}bn{}", prefix, number));
}

// Every second pixel, between zero channels.
std::string shrink(Network& net, const Feature& input, const std::string& prefix,
                   std::int64_t channels) {
  const auto integers = [&](const char* name, const Ints& values) {
    return net.constant(prefix + name, int_tensor(values));
  };
  const Feature sampled =
      net.apply("Slice", input, prefix + "sample",
                {integers("starts", {0, 0}), integers("ends", Ints(2, INT64_MAX)),
                 integers("axes", {2, 3}), integers("steps", {2, 2})});
  const std::int64_t added = (channels - input.channels) / 2;
  return net
      .apply("Pad", sampled, prefix + "widen", {integers("pads", {0, added, 0, 0, 0, added, 0, 0})})
      .name;
}

Feature block(Network& net, const Feature& input, const std::string& prefix,
              std::int64_t channels) {
  const bool shrinks = channels != input.channels;
  const Feature inner = net.apply(
      "Relu", conv_norm(net, input, prefix, 1, {channels, 3, shrinks ? 2 : 1}), prefix + "relu1");
  const Feature residual = conv_norm(net, inner, prefix, 2, {channels, 3});
  const std::string shortcut = shrinks ? shrink(net, input, prefix, channels) : input.name;
  return net.apply("Relu", net.apply("Add", residual, prefix + "add", {shortcut}),
                   prefix + "relu2");
}

}  // namespace

Graph build_resnet20(const ZooRequest& request) {
  Network net("resnet20", request);
  Feature feature = net.apply("Relu", conv_norm(net, net.input(), "", 1, {16, 3}), "relu");
  for (int stage = 0; stage < 3; ++stage) {
    for (int number = 0; number < 3; ++number) {
      feature = block(net, feature, fmt::format("layer{}.{}.", stage + 1, number),
                      std::int64_t{16} << stage);
    }
  }
  net.add_classifier(feature, "fc");
  return net.graph();
}

}  // namespace bitflock
