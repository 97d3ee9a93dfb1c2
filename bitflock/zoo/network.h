#pragma once

#include "bitflock/graph/builder.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {

struct Feature {
  std::string name;
  std::int64_t channels;
  std::int64_t height;
  std::int64_t width;
  std::int64_t stride = 1;    // from the input
  std::int64_t dilation = 1;  // of the convolutions that read it
};

struct Filters {
  std::int64_t count;
  std::int64_t size = 1;
  std::int64_t stride = 1;
  bool depthwise = false;
};

/// Adds the layers that built-in models are made of. Weights have PyTorch's names, and are the
/// request's pretrained ones where it has any.
class Network {
 public:
  /// Convolutions that would go beyond the `coarsest` stride dilate the later ones instead.
  Network(const std::string& name, const ZooRequest& request, std::int64_t coarsest = INT64_MAX);

  [[nodiscard]] Feature input() const;
  /// The layers from here on are not pretrained.
  void leave_encoder() { pretrained_ = nullptr; }

  Feature conv(const Feature& input, const std::string& name, Filters filters);
  Feature norm(const Feature& input, const std::string& name);
  /// Any operator that keeps the shape.
  Feature apply(std::string_view op, const Feature& input, const std::string& name,
                const Names& operands = {}, Attributes attributes = {});
  Feature relu6(const Feature& input, const std::string& name);
  std::string constant(const std::string& name, at::Tensor value) {
    return builder_.constant(name, std::move(value));
  }
  /// Small weights, and this bias.
  Feature last_conv(const Feature& input, const std::string& name, std::int64_t channels,
                    double bias);
  void add_output(const Feature& feature);
  void add_classifier(const Feature& input, const std::string& name);

  [[nodiscard]] const Graph& graph() const { return graph_; }

 private:
  std::string parameter(const std::string& name, at::Tensor fresh);
  std::string draw(const std::string& layer, const Ints& sizes, double deviation);

  const ZooRequest& request_;
  const Pretrained* pretrained_;
  std::int64_t coarsest_;
  Graph graph_;
  Builder builder_;
  std::int64_t layers_ = 0;
};

/// What a decoder starts from.
struct Encoded {
  Feature early;  // at a stride of 4
  Feature last;
};

/// A ResNet-18, ResNet-50 or MobileNetV2 as torchvision has it, the last without its widest layer.
Encoded add_encoder(Network& net, const std::string& name);

}  // namespace bitflock
