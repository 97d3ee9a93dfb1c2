#pragma once

// Darknet's detectors, as graphs that end in the raw grids of their [yolo] layers.

#include "bitflock/base/files.h"
#include "bitflock/base/random.h"
#include "bitflock/graph/graph.h"
#include "bitflock/zoo/darknet_cfg.h"

namespace bitflock {

/// Metadata of a model whose input may still take any multiple of this as its sides.
inline constexpr const char* kSizeStepKey = "bitflock.size_step";
/// Metadata of a model whose weights ended early: how many convolutions got theirs.
inline constexpr const char* kTrainedLayersKey = "bitflock.trained_layers";

/// `weights` are the bytes of a weights file, or empty. Layers beyond their end are drawn by the
/// key.
Graph build_darknet(const std::vector<CfgSection>& cfg, std::string_view weights,
                    const std::string& weights_name, Key key);

/// Whether the name is that of a .cfg file or of weights.
bool is_darknet_file(const fs::path& path);
/// Either of the two files; the other, and the names of the classes, are looked for beside it.
Graph read_darknet(const fs::path& path);

}  // namespace bitflock
