#pragma once

#include "bitflock/data/maps/kind.h"
#include "bitflock/data/objects.h"
#include "bitflock/exec/executor.h"

namespace bitflock {

/// One output that has values for each pixel, and how it is read.
struct DenseHead {
  std::string name;
  MapKind kind = MapKind::segmentation;
  std::int64_t channels = 0;
  Size size;
  Size input;  // the model's
  bool channels_last = false;
  bool probabilities = false;  // from a Softmax or a Sigmoid
  Names classes;               // empty until the data or the metadata name them
  std::vector<double> class_weights;

  /// With its name and kind still to be decided; nothing if the output of one image is no map.
  static std::optional<DenseHead> of(const Graph& graph, const std::string& output,
                                     const at::Tensor& values, Size input, bool input_is_nhwc);
  /// The name and the kind in an entry of `dense.heads`.
  static DenseHead parse(const std::string& entry);
  [[nodiscard]] std::string spelled() const;

  /// One channel says how likely the second of two classes is.
  [[nodiscard]] std::int64_t class_count() const { return std::max<std::int64_t>(2, channels); }
  /// The size at which it is compared with its targets in training.
  [[nodiscard]] Size grid() const {
    return kind == MapKind::image || size.height > input.height ? size : input;
  }
  /// The output as [images, channels, height, width].
  [[nodiscard]] at::Tensor maps(const at::Tensor& output) const;
  /// What one image's `maps` say of it at this size, on the CPU: [channels, height, width], with
  /// one channel of classes for those kinds.
  [[nodiscard]] at::Tensor result(const at::Tensor& map, const Framing& framing, Size wanted) const;
};

}  // namespace bitflock
