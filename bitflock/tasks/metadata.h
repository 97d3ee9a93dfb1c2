#pragma once

// What bitflock keeps in a model's metadata, so that later commands need no flags.

#include "bitflock/base/settings.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

inline constexpr const char* kFormatKey = "bitflock.format";

std::string metadata_key(std::string_view setting);
void require_known_format(const Graph& graph, const std::string& path);
bool is_quantized(const Graph& graph);

/// Fills the task, the preprocessing and the target, where the user has not set them.
void fill_from_metadata(Settings& settings, const Graph& graph);
/// Likewise, one setting.
void fill_stored(Settings& settings, const Graph& graph, std::string_view key);
/// Empty if the metadata names none.
Names classes_in_metadata(const Graph& graph);

void write_classes(Graph& graph, const Names& classes);
void write_target(Graph& graph, const Settings& settings);
void write_metadata(Graph& graph, const Settings& settings, const Names& classes);

/// Ultralytics' count of keypoints and of each one's numbers; empty if it is not there.
inline constexpr const char* kKeypointShapeKey = "kpt_shape";
Ints keypoint_shape_in_metadata(const Graph& graph);

}  // namespace bitflock
