#pragma once

#include "bitflock/quant/options.h"
#include "bitflock/quant/walk.h"

namespace bitflock {

/// Rounds a layer's weights one input after the other, and moves those still to come so that they
/// make up for each error, as far as the inputs go together (Frantar et al., GPTQ). `layer` is a
/// node of the `twin`, and the walk's rounded fronts stand before it. Returns the weights on their
/// steps, or nothing for a layer that does not suit this.
at::Tensor compensated_weights(const Node& layer, const Graph& twin, Walk& walk,
                               const QuantOptions& options, Fleet& fleet);

}  // namespace bitflock
