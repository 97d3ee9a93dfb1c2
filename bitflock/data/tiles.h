#pragma once

// How an image that is too large for a model is cut up.

#include "bitflock/base/settings.h"
#include "bitflock/data/header.h"

namespace bitflock {

/// What a model is shown of an image: all of it, or a tile.
struct View {
  Size image;
  Box window{};
  Rect core;  // the part that it answers for; those of an image's views cover it once

  static View whole(Size size) { return {size, size.whole(), Rect::of(size)}; }
  [[nodiscard]] bool is_whole() const { return image == Size{window.height, window.width}; }
  [[nodiscard]] bool is_first() const { return window.top == 0 && window.left == 0; }
  [[nodiscard]] bool is_last() const {
    return image == Size{window.top + window.height, window.left + window.width};
  }
  /// The window moved to this centre, as far as the image reaches.
  [[nodiscard]] Box window_around(double x, double y) const;
};

struct Tiling {
  Size tile;
  double overlap = 0;      // as a share of a tile
  std::int64_t above = 0;  // the longest side that stays whole; 0 goes by the file's format

  /// From the resolved `detect.*` settings. Tiles have the proportions of the model's `input`.
  static Tiling of(const Settings& settings, Size input);
  [[nodiscard]] bool cuts(const ImageHeader& header) const;
  /// Row by row.
  [[nodiscard]] std::vector<View> views(const ImageHeader& header) const;
};

}  // namespace bitflock
