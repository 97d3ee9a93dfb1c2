#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"

namespace bitflock {

/// Whether the file is to be read as a published curve.
bool names_curve(const std::string& path);

struct CodecComparison {
  std::string html;  // whole only on the worker that writes
  std::string text;
};

/// Rate and distortion of the job's inputs on one set of images, beside JPEG's and WebP's.
CodecComparison compare_codecs(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
