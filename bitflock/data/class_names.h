#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bitflock {

/// The same for names that differ only in case, or in `_` for a blank.
std::string folded_name(std::string name);

/// Where each of the `names` stands among the `known` ones, or -1. Case, and `_` for a blank, count
/// only where they tell two known names apart.
std::vector<std::int64_t> places_among(const std::vector<std::string>& known,
                                       const std::vector<std::string>& names);

/// "0", "1" and so on, which stand in for names that nobody gave.
std::vector<std::string> numbered_names(std::int64_t count);

/// The first few, for a message.
std::string first_names(const std::vector<std::string>& names);

}  // namespace bitflock
