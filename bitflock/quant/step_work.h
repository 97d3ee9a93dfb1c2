#pragma once

#include "bitflock/quant/corrections.h"

namespace bitflock {

/// The sizes of a model's activations.
struct Sizes {
  std::map<std::string, Ints> tensors;
  std::int64_t samples = 1;  // that they hold

  /// From a run on the first of the samples.
  static Sizes of(const Model& model, const PlainSlices& slices, Fleet& fleet);
  /// None for what is no activation.
  [[nodiscard]] const Ints& operator[](const std::string& tensor) const;
  [[nodiscard]] double count(const std::string& tensor) const;
};

/// A node as a table of costs knows it. Its first output is an activation.
std::pair<StepKind, Work> work_of(const Node& node, const Graph& graph, const Sizes& sizes);

}  // namespace bitflock
