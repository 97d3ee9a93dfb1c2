#pragma once

// Fits a detector and its data to each other.

#include "bitflock/run/workspace.h"

namespace bitflock {

/// Matches the classes, chooses the samples, and for `train` gives the workspace's subject the
/// head, tiles and anchors that suit them. `given` are the settings from before the model filled
/// any.
void open_detection(Workspace& work, const Listing& listing, const Settings& given, bool trains,
                    Fleet& fleet, Progress& progress);

/// Fills `detect.class_ids`, and refuses a list of the wrong length.
void fill_class_ids(const Subject& subject, Settings& settings);

/// Fills the settings by which boxes are kept: for `predict`, or as the model is to be scored.
void fill_thresholds(const Subject& subject, bool for_scoring, Settings& settings);

}  // namespace bitflock
