#pragma once

#include "bitflock/graph/onnx_file.h"

namespace bitflock {

/// An ImageNet model's weights from torchvision or timm, under torchvision's names.
struct Pretrained {
  std::string source;        // for messages
  std::string architecture;  // as the zoo calls it
  NamedTensors tensors;

  static Pretrained among(const NamedTensors& all, const std::string& source);

  /// How many classes its last layer scores; 0 if it has none.
  [[nodiscard]] std::int64_t classes() const;
  /// The graph's initializers that did not come from here.
  [[nodiscard]] Names missing_from(const Graph& graph) const;
};

NamedTensors parse_weights(std::string_view bytes, const std::string& source);

/// Whether a MODEL names such weights, in a file or on the hub.
bool names_weights(const std::string& path);

}  // namespace bitflock
