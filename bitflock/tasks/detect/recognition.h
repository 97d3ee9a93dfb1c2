#pragma once

#include "bitflock/base/settings.h"
#include "bitflock/tasks/detect/head.h"

namespace bitflock {

/// What is known of a model that may be a detector.
struct Evidence {
  const Graph& graph;
  const Tensors& outputs;  // of its network, on one blank image
  Size input;
  std::int64_t classes;  // as its metadata has them, else 0
  bool may_ask = true;   // else a head that cannot be decoded is no error
  Extras extras;
  std::string anchorless_name = "yolov8";  // for a head like that one, as its ending shows
};

/// The head that `detect.head` names, else the one that the evidence shows. It fills that setting,
/// the anchors and the grid scale. Decoded rows hide their anchors, which are left at a cell's
/// size. Throws if a named head does not fit, or if the outputs are a head's and nothing says how
/// to decode them.
std::optional<Head> recognise_head(const Evidence& evidence, Settings& settings);

/// What the candidates of such a model would have, by the settings, its metadata and its outputs.
Extras::Kind kind_of_extras(const Graph& graph, const Settings& settings);
/// With their count. `outputs` are the network's.
Extras extras_of(const Graph& graph, const Tensors& outputs, const Settings& settings);

/// As the setting `detect.anchors` has them.
std::string spelled_anchors(const std::vector<Anchor>& anchors);

}  // namespace bitflock
