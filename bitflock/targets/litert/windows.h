#pragma once

#include "bitflock/exec/window.h"
#include "bitflock/targets/litert/network.h"

namespace bitflock::litert {

/// An NHWC map, ready for an operator that pads either SAME or not at all.
struct Windowed {
  Id input;
  Flag padding;
};

/// Whether the windows over an unpadded map are those of SAME.
bool pads_same(const Sweeps& sweeps);
/// A Pad with zeros that made the map counts as the windows' own padding, if `fill` is zero too.
Windowed windowed(Network& network, const Placed& map, Sweeps sweeps, float fill = 0);

}  // namespace bitflock::litert
