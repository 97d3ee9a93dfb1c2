#pragma once

#include "bitflock/base/files.h"
#include "bitflock/run/subject.h"

namespace bitflock {

/// Writes each head's map of each image, and an overlay of it. Returns what to print.
std::string predict_maps(const Subject& subject, const Settings& settings, const Names& files,
                         const fs::path& out, Fleet& fleet, Progress& progress);

}  // namespace bitflock
