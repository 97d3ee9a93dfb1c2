#include "bitflock/data/image_formats.h"

#include <webp/decode.h>
#include <webp/encode.h>

#include <memory>

#include "bitflock/base/error.h"

namespace bitflock {

std::string encode_webp(const Image& image, int quality) {
  const Image colours = to_rgb(image);
  const auto width = static_cast<int>(image.width);
  std::uint8_t* bytes = nullptr;
  const std::size_t size =
      WebPEncodeRGB(colours.pixels.data(), width, static_cast<int>(image.height), 3 * width,
                    static_cast<float>(quality), &bytes);
  const std::unique_ptr<std::uint8_t, decltype(&WebPFree)> owner(bytes, WebPFree);
  if (size == 0)
    throw RunError("WebP cannot hold a picture of {} x {} pixels", image.width, image.height);
  return {reinterpret_cast<const char*>(bytes), size};
}

Size webp_size(std::string_view start) {
  int width = 0;
  int height = 0;
  if (WebPGetInfo(reinterpret_cast<const std::uint8_t*>(start.data()), start.size(), &width,
                  &height) == 0)
    throw InputError("its WebP header is damaged");
  return {height, width};
}

Image decode_webp(std::string_view bytes) {
  const auto* data = reinterpret_cast<const std::uint8_t*>(bytes.data());
  const Size size = webp_size(bytes);
  WebPBitstreamFeatures features{};
  const bool has_alpha =
      WebPGetFeatures(data, bytes.size(), &features) == VP8_STATUS_OK && features.has_alpha != 0;
  Image image = Image::blank(size.height, size.width, has_alpha ? 4 : 3);
  if ((has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto)(
          data, bytes.size(), image.pixels.data(), image.pixels.size(),
          static_cast<int>(image.channels * size.width)) == nullptr)
    throw InputError("it is damaged, cut short or animated");
  return image;
}

}  // namespace bitflock
