#pragma once

#include <array>

#include "bitflock/base/random.h"
#include "bitflock/zoo/pretrained.h"

namespace bitflock {

inline constexpr std::string_view kZooPrefix = "zoo:";

/// One output of a model that predicts for each pixel.
struct ZooHead {
  std::string name;
  std::int64_t channels;
  double typical = 0;  // unless it is 0, the output starts at this value and learns in its units
};

/// What a built-in architecture is built for.
struct ZooRequest {
  std::int64_t channels;
  std::int64_t height;
  std::int64_t width;
  std::int64_t classes;
  Key key;
  const Pretrained* pretrained = nullptr;
  std::string encoder;
  std::vector<ZooHead> heads;
};

struct Architecture {
  Graph (*build)(const ZooRequest&);  // null for those of zoo/codecs.h
  std::string_view task;
  bool is_encoder = false;  // such a one is made for ImageNet's images
  bool takes_encoder = false;

  /// `name` is what follows "zoo:". An unknown one is an error.
  static const Architecture& named(std::string_view name);
};

struct MobileNetStage {
  int blocks;
  std::int64_t channels;
  std::int64_t stride;
};
inline constexpr std::array<MobileNetStage, 7> kMobileNetStages = {
    {{1, 16, 1}, {2, 24, 2}, {3, 32, 2}, {4, 64, 2}, {3, 96, 1}, {3, 160, 2}, {1, 320, 1}}};

/// He et al.'s ResNet-20 for CIFAR, whose shortcuts have no weights.
Graph build_resnet20(const ZooRequest& request);
/// The request's encoder, with a last layer.
Graph build_imagenet_classifier(const ZooRequest& request);
Graph build_deeplabv3lite(const ZooRequest& request);
Graph build_yolov3(const ZooRequest& request);
Graph build_yolov3_tiny(const ZooRequest& request);

}  // namespace bitflock
