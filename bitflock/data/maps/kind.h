#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace bitflock {

/// What a map holds for each pixel of an image.
enum class MapKind : std::uint8_t { segmentation, depth, motion, image };

/// In the same order.
inline constexpr std::array<std::string_view, 4> kMapKinds = {"segmentation", "depth", "motion",
                                                              "image"};

/// The role of the frames that come before a dataset's images.
inline constexpr std::string_view kPreviousFrames = "previous";

inline std::string_view name_of(MapKind kind) { return kMapKinds[static_cast<std::size_t>(kind)]; }

inline std::optional<MapKind> map_kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kMapKinds, name);
  if (found == kMapKinds.end()) return std::nullopt;
  return static_cast<MapKind>(found - kMapKinds.begin());
}

inline bool has_classes(MapKind kind) {
  return kind == MapKind::segmentation || kind == MapKind::motion;
}

}  // namespace bitflock
