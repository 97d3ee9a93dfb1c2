#pragma once

// The convolutions that end a detector.

#include "bitflock/base/random.h"
#include "bitflock/tasks/detect/head.h"

namespace bitflock {

/// The graph with those layers giving zeros, so that each candidate's box is its anchor.
Graph silenced(Graph graph);

/// Gives them other classes: for each, the old class whose filters it inherits, or -1.
/// Boxes and objectness keep theirs unless the layers are `untrained`. Returns the new weights'
/// names.
Names replace_classes(Graph& graph, const Head& head, const Ints& inherited, bool untrained,
                      Key key);

}  // namespace bitflock
