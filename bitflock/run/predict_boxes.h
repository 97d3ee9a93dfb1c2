#pragma once

#include "bitflock/base/files.h"
#include "bitflock/base/progress.h"
#include "bitflock/run/prediction_folder.h"
#include "bitflock/run/subject.h"

namespace bitflock {

/// Runs a detector on image files, and writes what `detect.write` asks for into `out`.
/// Returns the lines for the user.
std::string predict_boxes(const Subject& subject, const Settings& settings, const Names& files,
                          PredictionFolder& out, Fleet& fleet, Progress& progress);

}  // namespace bitflock
