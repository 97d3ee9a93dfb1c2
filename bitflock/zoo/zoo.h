#pragma once

#include <string_view>

#include "bitflock/base/random.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

inline constexpr std::string_view kZooPrefix = "zoo:";

/// What a built-in architecture is built for.
struct ZooRequest {
  std::int64_t channels;
  std::int64_t height;
  std::int64_t width;
  std::int64_t classes;
  Key key;
};

/// Whether it is a detector, else a classifier. An unknown name is an error.
bool zoo_model_detects(std::string_view name);
/// An untrained model. `name` is what follows "zoo:".
Graph build_zoo_model(std::string_view name, const ZooRequest& request);

/// He et al.'s ResNet-20 for CIFAR, whose shortcuts have no weights.
Graph build_resnet20(const ZooRequest& request);
Graph build_yolov3(const ZooRequest& request);
Graph build_yolov3_tiny(const ZooRequest& request);

}  // namespace bitflock
