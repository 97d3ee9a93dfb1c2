#pragma once

#include "bitflock/exec/executor.h"

namespace bitflock {

/// An initializer that the optimizer updates.
struct Trainable {
  std::string name;
  bool decays = false;
  /// The optimizer sees the tensor divided by these: one for the whole, or one for each row.
  std::vector<float> units = {1};
  double rate_factor = 1;
  at::Tensor floor;  // bounds, if defined
  at::Tensor ceiling;
  /// If set, it pulls this tensor towards its rounded value once all are updated: harder with the
  /// learning rate, times the share of the steps that is done.
  std::function<void(const Executor&, double pull)> damp;
  /// If set, it corrects this tensor in place once all are updated. It may read the others.
  std::function<void(const Executor&)> constrain;
  std::int64_t steps = INT64_MAX;  // after which it stays as it is
};

/// Whether a user's pattern means this node, or this initializer of it.
bool names_layer(const std::string& pattern, const Node& layer, const std::string& initializer);

/// The layers that `train.freeze` names.
class FrozenLayers {
 public:
  /// Throws if a pattern matches nothing. The `exempt` initializers train in any case.
  FrozenLayers(const Graph& graph, Names patterns, Names exempt = {});
  /// Freezes one more initializer.
  void add(const std::string& initializer) { added_.push_back(initializer); }
  [[nodiscard]] bool contains(const Node& layer, const std::string& initializer) const;

 private:
  Names patterns_;
  Names exempt_;
  Names added_;
};

/// A weight or bias of a layer.
struct LayerWeight {
  const Node* layer;
  const Node* quantizer;  // between the two, or null
  std::string name;
};

/// The initializers that a framework would have trained. Other constants, such as the bounds of a
/// Clip or a built-in normalization, are not among them.
std::vector<LayerWeight> layer_weights(const Graph& graph);

/// Each of those once, unless it is frozen.
std::vector<Trainable> trainable_weights(const Graph& graph, const FrozenLayers& frozen);

}  // namespace bitflock
