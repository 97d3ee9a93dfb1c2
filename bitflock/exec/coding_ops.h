#pragma once

// Our own operators in the graph that a codec trains on. No file holds them.

#include <string_view>

namespace bitflock {

/// (x, keys) -> x with uniform noise of width 1. Each sample draws it from its key and `stream`.
inline constexpr std::string_view kNoise = "bitflock.Noise";
/// (x) -> the larger of x and `bound`. Below that, a gradient passes if it leads back up.
inline constexpr std::string_view kLowerBound = "bitflock.LowerBound";
inline constexpr std::string_view kErfc = "bitflock.Erfc";

}  // namespace bitflock
