#pragma once

// The text of a list of images and their targets.

#include <vector>

#include "bitflock/base/files.h"

namespace bitflock {

std::vector<std::string> lines_of(const fs::path& list);
std::vector<std::string> paths_in(const std::string& line);
bool lists_pairs(const fs::path& list);

/// The roles that the names of a list's columns give.
std::vector<std::string> roles_of_columns(const std::string& heading);
/// For each of the line's paths, the role of its column.
std::vector<std::string> roles_in_line(const std::string& line,
                                       const std::vector<std::string>& columns);

}  // namespace bitflock
