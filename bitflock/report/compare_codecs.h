#pragma once

#include "bitflock/base/job.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

struct CodecComparison {
  std::string html;  // whole only on the worker that writes
  std::string text;
};

/// Rate and distortion of the job's inputs on one set of images, beside JPEG's and WebP's.
CodecComparison compare_codecs(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
