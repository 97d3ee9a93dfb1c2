#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <limits>

#include "bitflock/graph/builder.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

struct Feature {
  std::string name;
  std::int64_t channels;
};

class ResNet {
 public:
  ResNet(Graph& graph, Key key) : builder_(graph), key_(key) {}

  Feature conv_norm(const Feature& input, const std::string& prefix, int number,
                    std::int64_t channels, std::int64_t stride) {
    const std::string conv = fmt::format("{}conv{}", prefix, number);
    const std::string norm = fmt::format("{}bn{}", prefix, number);
    const std::string weights = draw(conv, {channels, input.channels, 3, 3},
                                     std::sqrt(2.0 / static_cast<double>(9 * input.channels)));
    const std::string sums = builder_.node(
        "Conv", conv, {input.name, weights},
        {{"kernel_shape", Ints{3, 3}}, {"pads", Ints(4, 1)}, {"strides", Ints(2, stride)}});
    return {builder_.node("BatchNormalization", norm,
                          {sums, builder_.constant(norm + ".weight", at::ones({channels})),
                           builder_.constant(norm + ".bias", at::zeros({channels})),
                           builder_.constant(norm + ".running_mean", at::zeros({channels})),
                           builder_.constant(norm + ".running_var", at::ones({channels}))}),
            channels};
  }

  Feature relu(const Feature& input, const std::string& name) {
    return {builder_.node("Relu", name, {input.name}), input.channels};
  }

  Feature block(const Feature& input, const std::string& prefix, std::int64_t channels) {
    const bool shrinks = channels != input.channels;
    const Feature inner =
        relu(conv_norm(input, prefix, 1, channels, shrinks ? 2 : 1), prefix + "relu1");
    const Feature residual = conv_norm(inner, prefix, 2, channels, 1);
    const std::string shortcut = shrinks ? shrink(input, prefix, channels) : input.name;
    return relu({builder_.node("Add", prefix + "add", {residual.name, shortcut}), channels},
                prefix + "relu2");
  }

  void classifier(const Feature& input, std::int64_t classes) {
    const std::string features = builder_.node(
        "Flatten", "features", {builder_.node("GlobalAveragePool", "pool", {input.name})});
    builder_.node("Gemm", "logits",
                  {features,
                   draw("fc", {classes, input.channels},
                        std::sqrt(1.0 / static_cast<double>(input.channels))),
                   builder_.constant("fc.bias", at::zeros({classes}))},
                  {{"transB", std::int64_t{1}}});
  }

 private:
  std::string draw(const std::string& layer, const Ints& sizes, double deviation) {
    return builder_.constant(layer + ".weight",
                             normal_tensor(sizes, deviation, key_.with(layers_++)));
  }

  // Every second pixel, between zero channels.
  std::string shrink(const Feature& input, const std::string& prefix, std::int64_t channels) {
    const auto integers = [&](const char* name, const Ints& values) {
      return builder_.constant(prefix + name, int_tensor(values));
    };
    const std::string sampled =
        builder_.node("Slice", prefix + "sample",
                      {input.name, integers("starts", {0, 0}),
                       integers("ends", Ints(2, std::numeric_limits<std::int64_t>::max())),
                       integers("axes", {2, 3}), integers("steps", {2, 2})});
    const std::int64_t added = (channels - input.channels) / 2;
    return builder_.node("Pad", prefix + "widen",
                         {sampled, integers("pads", {0, added, 0, 0, 0, added, 0, 0})});
  }

  Builder builder_;
  Key key_;
  std::int64_t layers_ = 0;
};

}  // namespace

Graph build_resnet20(const ZooRequest& request) {
  const Dimension batch{-1, "N"};
  Graph graph{.name = "resnet20"};
  graph.inputs = {
      {"input", at::kFloat,
       std::vector<Dimension>{batch, {request.channels}, {request.height}, {request.width}}}};
  graph.outputs = {{"logits", at::kFloat, std::vector<Dimension>{batch, {request.classes}}}};
  ResNet net(graph, request.key);
  Feature feature = net.relu(net.conv_norm({"input", request.channels}, "", 1, 16, 1), "relu");
  for (int stage = 0; stage < 3; ++stage) {
    for (int block = 0; block < 3; ++block) {
      feature = net.block(feature, fmt::format("layer{}.{}.", stage + 1, block),
                          std::int64_t{16} << stage);
    }
  }
  net.classifier(feature, request.classes);
  return graph;
}

}  // namespace bitflock
