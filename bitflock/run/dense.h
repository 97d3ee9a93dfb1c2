#pragma once

// A dense model's heads, matched with the targets in its data.

#include "bitflock/run/workspace.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {

/// Those of the listing's targets.
Names roles_in(const Listing& listing);

/// The heads that a built-in model needs for the data. It fills `dense.heads`, and gives the
/// `classes` of the first segmentation.
std::vector<ZooHead> heads_for_data(const Listing& listing, Job& job, Names& classes);

/// Sets the workspace's data, and its heads' classes and their weights.
void open_dense(Workspace& work, const Listing& listing, bool trains, Progress& progress);

}  // namespace bitflock
