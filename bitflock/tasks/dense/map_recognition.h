#pragma once

#include "bitflock/base/settings.h"
#include "bitflock/tasks/dense/dense_head.h"

namespace bitflock {

/// A head for each of one image's outputs, still without its kind; none unless all are maps.
std::vector<DenseHead> maps_among(const Graph& graph, const Tensors& outputs, Size input,
                                  bool input_is_nhwc);

/// Whether they are those of a segmenter, as far as shows without any data.
bool looks_like_segmenter(const std::vector<DenseHead>& heads);

/// Gives each its name and kind from `dense.heads`. That is first filled, by the outputs and by
/// the `roles` of the data's targets.
void name_heads(std::vector<DenseHead>& heads, const Graph& graph, const Names& roles,
                Settings& settings);

/// Fills `data.depth_scale` with KITTI's, and returns it.
double fill_depth_scale(Settings& settings);

/// Those that `dense.heads` lists, with only their names and kinds.
std::vector<DenseHead> listed_heads(const Settings& settings);

}  // namespace bitflock
