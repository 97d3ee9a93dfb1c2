#pragma once

// What an image file says of itself, ahead of its pixels.

#include <functional>

#include "bitflock/data/objects.h"

namespace bitflock {

/// How stored pixels are turned to stand upright, by EXIF's numbers 1 to 8.
struct Orientation {
  int number = 1;

  [[nodiscard]] bool transposes() const { return number >= 5; }
  [[nodiscard]] Size upright(Size stored) const {
    return transposes() ? Size{stored.width, stored.height} : stored;
  }
  [[nodiscard]] Rect upright(Rect box, Size stored) const;
  [[nodiscard]] Image upright(Image stored) const;
};

struct ImageHeader {
  Size size;  // upright
  Orientation orientation;
  bool is_jpeg = false;
};

/// Gives up to `count` bytes of a file, from `offset` on.
using ReadBytes = std::function<std::string(std::uint64_t offset, std::uint64_t count)>;

/// Of a JPEG or PNG file. An InputError gives only the reason.
ImageHeader read_header(const ReadBytes& read);

}  // namespace bitflock
