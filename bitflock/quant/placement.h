#pragma once

// Where quantizers go so that a target runs a model in integers.

#include "bitflock/exec/quantizer.h"
#include "bitflock/quant/precision.h"
#include "bitflock/targets/litert/kernels.h"

namespace bitflock {

/// Activations that are quantized with one scale.
struct ScaleGroup {
  Names tensors;
  Names observed;  // those whose values the others only repeat
  int bits = 8;
  bool ends_model = false;  // no layer follows
  bool for_layers = false;  // they round again what another group has given more bits
  std::optional<litert::FixedScale> fixed;
};

/// In the order of computation.
using Placement = std::vector<ScaleGroup>;

/// The arithmetic after a model's last layers stays float, unless `precisions` names it. For a
/// target that is integer only, just that which decodes does.
Placement place_quantizers(const Graph& graph, const Target& target, const Precisions& precisions);

/// Whether the node only moves or selects the values of its first input.
bool keeps_values(const Graph& graph, const Node& node);

/// The tensor, or the result of the Relu or Clip that alone reads it.
std::string after_activation(const Links& links, const std::string& tensor);

/// The largest scale for this tensor at which ONNX Runtime can drop the Clip that made it. A Clip
/// that stays keeps the layer before it in float.
float largest_scale(const Graph& graph, const Links& links, const std::string& tensor,
                    const QuantizerSpec& spec);

}  // namespace bitflock
