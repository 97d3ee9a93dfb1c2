#pragma once

// What learned codecs are compared with.

#include <array>

#include "bitflock/data/image_formats.h"

namespace bitflock {

inline constexpr std::array kClassicQualities = {2, 5, 10, 15, 20, 30, 45, 60, 75, 85, 92};

/// What comes back from JPEG or WebP, and the size of the file.
inline std::pair<Image, std::size_t> through_classic_codec(const Image& image, bool webp,
                                                           int quality) {
  const std::string file = webp ? encode_webp(image, quality) : encode_jpeg(image, quality);
  return {decode_image(file, webp ? "WebP" : "JPEG"), file.size()};
}

/// At most so many pixels a side.
inline Image middle_of(const Image& image, std::int64_t side) {
  const Size kept = {std::min(image.height, side), std::min(image.width, side)};
  return cropped(image, {(image.height - kept.height) / 2, (image.width - kept.width) / 2,
                         kept.height, kept.width});
}

}  // namespace bitflock
