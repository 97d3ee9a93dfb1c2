#include "bitflock/data/image_formats.h"

namespace bitflock {

Image without_alpha(const Image& image) {
  const std::int64_t colours = image.channels - 1;
  Image opaque = Image::blank(image.height, image.width, colours);
  for (std::int64_t i = 0; i < image.height * image.width; ++i) {
    for (std::int64_t c = 0; c < colours; ++c)
      opaque.pixels[i * colours + c] = image.pixels[i * image.channels + c];
  }
  return opaque;
}

Image on_ground(const Image& image) {
  constexpr int kNearlyWhite = 240;
  const std::int64_t colours = image.channels - 1;
  const std::int64_t count = image.height * image.width;
  const auto alpha = [&](std::int64_t pixel) {
    return image.pixels[pixel * image.channels + colours];
  };
  Image shown = without_alpha(image);
  int lowest = 255;
  int highest = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    lowest = std::min<int>(lowest, alpha(i));
    highest = std::max<int>(highest, alpha(i));
  }
  // Some programs leave the channel at 0 when they have no use for it.
  if (lowest == 255 || highest == 0) return shown;
  int ground = 0;
  for (std::int64_t i = 0; i < count * colours && ground == 0; ++i) {
    if (alpha(i / colours) > 0 && shown.pixels[i] < kNearlyWhite) ground = 255;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    for (std::int64_t c = 0; c < colours; ++c) {
      std::uint8_t& level = shown.pixels[i * colours + c];
      level = static_cast<std::uint8_t>((level * alpha(i) + ground * (255 - alpha(i)) + 127) / 255);
    }
  }
  return shown;
}

}  // namespace bitflock
