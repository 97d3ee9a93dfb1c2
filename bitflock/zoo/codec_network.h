#pragma once

#include <functional>

#include "bitflock/graph/builder.h"
#include "bitflock/zoo/codecs.h"

namespace bitflock {

/// Gives the weights of this name and shape.
using WeightSource = std::function<at::Tensor(const std::string& name, const Ints& sizes)>;

Graph assemble_codec(CodecKind kind, CodecWidths widths, bool for_training,
                     const WeightSource& source);

/// GDN's parameters are stored as the roots of their values plus this.
inline constexpr float kGdnPedestal = 0x1p-36F;

}  // namespace bitflock
