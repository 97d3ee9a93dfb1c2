#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitflock {

inline constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 28U;

/// A rectangle of pixels.
struct Box {
  std::int64_t top;
  std::int64_t left;
  std::int64_t height;
  std::int64_t width;
};

struct Size {
  std::int64_t height = kMaxImagePixels;
  std::int64_t width = kMaxImagePixels;

  [[nodiscard]] Box whole() const { return {0, 0, height, width}; }
  [[nodiscard]] std::int64_t longest() const { return std::max(height, width); }
  bool operator==(const Size&) const = default;
};

/// 8-bit pixels, row by row: gray with one channel, RGB with three.
struct Image {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t channels = 0;
  std::vector<std::uint8_t> pixels;

  /// Refuses more than kMaxImagePixels.
  static void require_within_limit(std::int64_t height, std::int64_t width);
  /// Black, and within that limit.
  static Image blank(std::int64_t height, std::int64_t width, std::int64_t channels);

  [[nodiscard]] Size size() const { return {height, width}; }
  [[nodiscard]] std::uint8_t* at(std::int64_t row, std::int64_t column) {
    return pixels.data() + (row * width + column) * channels;
  }
  [[nodiscard]] const std::uint8_t* at(std::int64_t row, std::int64_t column) const {
    return pixels.data() + (row * width + column) * channels;
  }
  /// Copies another image with as many channels to this corner, as far as it fits.
  void paste(const Image& other, std::int64_t top, std::int64_t left);
};

/// Decodes a JPEG, PNG, WebP or BMP file, recognised by its content, and turns it upright. Errors
/// call the image `name`. A JPEG file is decoded at a half, a quarter or an eighth of its size, if
/// that leaves the `least` size.
Image decode_image(std::string_view bytes, const std::string& name, Size least = {});
std::string encode_jpeg(const Image& image, int quality = 90);

/// Throws the error for an image that cannot be decoded.
[[noreturn]] void refuse_image(const std::string& name, std::string_view reason);

/// Whether a file's name marks it as an image.
bool has_image_extension(std::string_view file_name);
/// Also if only its content does, under no extension or that of another kind of image.
bool is_image_file(std::string_view path);

Image to_gray(Image image);
Image to_rgb(Image image);
Image cropped(const Image& image, Box kept);

/// The part `kept` of the image resized to `height` x `width`, with the arithmetic of Pillow's
/// antialiased bilinear filter: first across, then down.
Image resize(const Image& image, std::int64_t height, std::int64_t width, Box kept);
Image resize(Image image, Size size);

}  // namespace bitflock
