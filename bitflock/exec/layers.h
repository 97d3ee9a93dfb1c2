#pragma once

// The layers that have weights, how those are laid out, and the activations after them.

#include <cmath>

#include "bitflock/exec/traits.h"

namespace bitflock {

/// A Conv by 0, 1, 2, ..., with which a detector takes the mean of a distribution over distances.
/// It is arithmetic, not a layer.
bool takes_expectation(const Graph& graph, const Node& node);

/// Any other Conv, ConvTranspose, Gemm or MatMul whose weights are a float initializer.
bool is_weighted_layer(const Graph& graph, const Node& node);

/// The axis of a layer's weights that runs over its outputs.
std::int64_t output_axis(const Node& layer, const at::Tensor& weights);
/// Whether each of its outputs has its own place along that axis. A ConvTranspose's groups share.
bool has_own_filters(const Node& layer);
/// A Conv with a group for each of its several channels.
bool is_depthwise(const Node& layer, const at::Tensor& weights);
/// A Conv over images that is one matrix product of their pixels.
bool is_pointwise(const Node& layer, at::IntArrayRef weights);
/// Counted from the end: the axis of the channels in the layer's input and output.
std::int64_t channel_axis(const at::Tensor& weights);

/// The initializer that is added to the layer's channels and to nothing else; else empty.
std::string own_bias(const Node& layer, const Graph& graph, const Links& links);

/// What a Relu or Clip lets through.
struct Bounds {
  float floor = -INFINITY;
  float ceiling = INFINITY;
};

/// Nothing unless the node is a Relu, or a Clip between constants.
std::optional<Bounds> bounds_of(const Graph& graph, const Node* node);

/// The Softmax or Sigmoid that makes an output, apart from reshaping and rounding; else null.
const Node* final_activation(const Graph& graph, const std::string& output);

}  // namespace bitflock
