#pragma once

#include "bitflock/data/image.h"

namespace bitflock {

/// The numbers that an image file stores, neither scaled nor looked up in its palette.
struct Raster {
  Size size;
  std::vector<std::uint32_t> values;   // row by row
  bool is_colour = false;              // then they are 0xRRGGBB
  std::vector<std::uint32_t> palette;  // if they are indices: the colours
};

/// An InputError gives only the reason.
Raster decode_png_raster(std::string_view bytes);

/// Of one channel of 8 or 16 bits, or of three of 8.
std::string encode_png(Size size, std::int64_t channels, int bits, const std::uint8_t* pixels);

inline std::string encode_png(const Image& image) {
  return encode_png(image.size(), image.channels, 8, image.pixels.data());
}

}  // namespace bitflock
