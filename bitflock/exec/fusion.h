#pragma once

#include "bitflock/exec/curves.h"
#include "bitflock/exec/flow.h"
#include "bitflock/exec/step.h"

namespace bitflock {

/// The graph's nodes as steps, in order. Those that a row of the table in fusion.cpp matches become
/// one fused step, and the others run from the operator table. `changing` are the initializers that
/// do so between steps.
Steps plan_steps(const Graph& graph, const Runtime& runtime, bool for_training,
                 const TensorSet& changing);

/// The places of a fused layer's inputs. Only integer layers have the first two scales.
enum LayerInput : std::uint8_t {
  kImages,
  kWeights,
  kBias,
  kInputScale,
  kWeightScale,
  kOutputScale
};

/// What a fused step looks for its pattern in.
struct Matcher {
  const Graph& graph;
  const Runtime& runtime;
  bool is_qat;
  const TensorSet& changing;
  Links links{graph};
  Flow flow{graph};
  std::set<const Node*> absorbed;  // later nodes that a step has taken in

  /// Whether its constants stay as they are, apart from scales, and cannot add axes to a map.
  [[nodiscard]] bool is_fixed(const Curve& curve) const;
  /// A tensor of the shape and type of these weights: an initializer, or what training makes from
  /// one by gains, bounds or a look-up. Else undefined.
  [[nodiscard]] at::Tensor shaped_like(const std::string& weights, int depth = 0) const;
  /// The float weights of a convolution over images, if those and its bias can be packed ahead.
  [[nodiscard]] at::Tensor packable_filters(const Node& layer) const;
};

/// Gives the step that begins at the node, or null.
using Fusion = std::unique_ptr<const Step>(const Node& node, Matcher& matcher);

}  // namespace bitflock
