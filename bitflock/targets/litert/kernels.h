#pragma once

// What LiteRT's integer kernels ask of the quantizers around them. Qualcomm's ask the same.

#include "bitflock/exec/curves.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/targets/target.h"

namespace bitflock::litert {

/// Whether LiteRT has the node, but no integer kernel for it.
bool runs_in_float(const Graph& graph, const Node& node);

/// The activation behind the tensor that is spelled in several nodes and runs as one, if any.
std::optional<Curve> whole_activation(const Graph& graph, const Links& links,
                                      const std::string& tensor);

bool is_gelu(const Graph& graph, const Curve& curve);

struct FixedScale {
  float step;
  QuantizerSpec spec;
};

/// What the specification prescribes for the node's result, if anything. The node may be null.
std::optional<FixedScale> fixed_scale(const Node* node, int bits, const Target& target);

}  // namespace bitflock::litert
