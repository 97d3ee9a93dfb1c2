#pragma once

// Where quantizers go so that ONNX Runtime runs a model in integers.

#include <map>
#include <string>

#include "bitflock/graph/graph.h"

namespace bitflock {

/// Each activation to quantize, with the one whose scale it takes: itself, unless it only moves
/// or selects values that are quantized already.
using Placement = std::map<std::string, std::string>;

/// A layer is integer only with quantizers on its inputs and on its output, after its activation.
/// What follows a model's last layers stays float, and so do its outputs.
Placement place_quantizers(const Graph& graph);

/// A Conv, Gemm or MatMul with constant weights.
bool is_weighted_layer(const Graph& graph, const Node& node);

/// The axis of a layer's weights that runs over its outputs.
std::int64_t output_axis(const Node& layer, const at::Tensor& weights);

/// The largest scale for this tensor at which ONNX Runtime can drop the Clip that made it. A Clip
/// that stays keeps the layer before it in float.
float largest_scale(const Graph& graph, const Links& links, const std::string& tensor,
                    std::int64_t zero_point);

}  // namespace bitflock
