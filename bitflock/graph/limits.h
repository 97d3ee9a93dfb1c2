#pragma once

// What a model may have at most. docs/limits.md states these.

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bitflock {

inline constexpr std::size_t kMostAxes = 32;
inline constexpr std::int64_t kMostNodes = 250000;
/// The bodies of If and Loop, within each other.
inline constexpr int kDeepestBody = 16;
/// The functions that a file defines, within each other.
inline constexpr int kDeepestCall = 64;

/// Counts the parts of a serialized model, since parsing takes a hundred times the two bytes that
/// each may have in the file. What is malformed is left to the parser. An InputError gives only the
/// reason.
void require_few_parts(std::string_view model);

}  // namespace bitflock
