#pragma once

// What the names of splits and classes mean, however they are spelled.

#include "bitflock/base/files.h"

namespace bitflock {

inline constexpr std::string_view kTrainAndVal = "trainval";

/// "train", "val", "test" or `kTrainAndVal` if the last such word in the path says so, else empty.
std::string split_among(const fs::path& path);

/// A class's name without its case, and without what parts its words.
std::string plain_name(const std::string& name);

}  // namespace bitflock
