#pragma once

// The IDX files of MNIST and its relatives, plain or gzipped.

#include "bitflock/base/files.h"
#include "bitflock/data/image_source.h"

namespace bitflock {

/// A plain file is read image by image; a gzipped one is unpacked into memory.
std::shared_ptr<const ImageSource> idx_images(const fs::path& path);

std::vector<std::int64_t> read_idx_labels(const fs::path& path);

}  // namespace bitflock
