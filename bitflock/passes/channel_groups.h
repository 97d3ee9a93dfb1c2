#pragma once

#include "bitflock/exec/flow.h"

namespace bitflock {

/// Channels that can be reordered or removed, if that is done to all of these together.
struct ChannelGroup {
  std::int64_t size = 0;
  std::vector<std::pair<std::string, std::int64_t>> parameters;  // initializers, and their axes
  Names readers;      // the weights of the layers that take the channels in
  Names activations;  // those that no layer makes
};

/// Channels that reach an output, an operator that tells them apart, or a `fixed` initializer are
/// in none.
std::vector<ChannelGroup> channel_groups(const Graph& graph, const TensorSet& fixed);

/// Adds unused channels where a few more give a depthwise layer a `multiple` of that many.
Graph pad_depthwise_channels(Graph graph, std::int64_t multiple);

}  // namespace bitflock
