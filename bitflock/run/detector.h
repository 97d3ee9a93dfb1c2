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

/// Says what was assumed about a detector whose file does not say it.
void note_guesses(const Subject& subject, const Settings& given, const Settings& settings,
                  Progress& progress);

}  // namespace bitflock
