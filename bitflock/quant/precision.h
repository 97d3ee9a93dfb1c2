#pragma once

// How many bits each layer gets.

#include "bitflock/exec/flow.h"
#include "bitflock/targets/target.h"

namespace bitflock {

struct Precision {
  static constexpr int kFloat = 32;

  int weights = 8;
  int activations = 8;  // of the layer's input

  static Precision floating() { return {kFloat, kFloat}; }
  bool operator==(const Precision&) const = default;
  [[nodiscard]] bool is_float() const { return weights == kFloat; }
  /// Its weights may still be stored in few bits.
  [[nodiscard]] bool computes_in_float() const { return activations == kFloat; }
  /// As `quant.layers` spells it.
  [[nodiscard]] std::string text() const;
  /// The next step up that the target has, if any.
  [[nodiscard]] std::optional<Precision> raised(const Target& target) const;
};

struct Precisions {
  /// By the node's first output: every weighted layer, and other nodes that have been chosen for.
  std::map<std::string, Precision> nodes;
  int between = 8;  // of an activation that no layer reads
  TensorSet named;  // the nodes that the user has chosen for
  /// Whether a 1x1 convolution that only float nodes read is written as a matrix product, for a
  /// target whose convolutions cannot give floats.
  bool products = false;

  /// From the bit widths and `quant.layers`. Refuses what the target or the graph does not have.
  static Precisions of(const Graph& graph, const Settings& settings);
  bool operator==(const Precisions&) const = default;
};

/// The weighted layers that can be quantized: those of the network that read an activation.
std::vector<const Node*> quantizable_layers(const Graph& graph);

}  // namespace bitflock
