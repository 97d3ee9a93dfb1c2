// The header of an image, and the pixels of a BMP file. Other libraries decode the other formats.

#include "bitflock/data/header.h"
#include "bitflock/data/image_formats.h"
#include "fuzz/harness.h"

void bitflock::fuzz::parse(std::string_view input) {
  const ImageHeader header = read_header([&](std::uint64_t offset, std::uint64_t count) {
    return std::string(input.substr(std::min<std::uint64_t>(offset, input.size()), count));
  });
  // A few bytes of run lengths may rightly stand for a larger image, which only takes longer.
  constexpr std::int64_t kMostPixels = 1 << 20;
  if (format_of(input) == ImageFormat::bmp && header.size.height * header.size.width <= kMostPixels)
    decode_bmp_raster(input);
}
