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

/// By a file's first 16 bytes. Those that we cannot decode are named for the error's sake.
enum class ImageFormat : std::uint8_t { unknown, jpeg, png, tiff, webp, bmp, gif, heif };
ImageFormat format_of(std::string_view first_bytes);

/// The unsigned number of `size` bytes at this place; zero beyond the end.
std::int64_t number_at(std::string_view bytes, std::size_t at, std::size_t size, bool big_endian);

struct ImageHeader {
  Size size;  // upright
  Orientation orientation;
  bool is_jpeg = false;
};

/// Gives up to `count` bytes of a file, from `offset` on.
using ReadBytes = std::function<std::string(std::uint64_t offset, std::uint64_t count)>;

/// Of any image file but a TIFF. An InputError gives only the reason.
ImageHeader read_header(const ReadBytes& read);

}  // namespace bitflock
