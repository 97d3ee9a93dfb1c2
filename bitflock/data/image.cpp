#include "bitflock/data/image.h"

#include <cmath>

#include "bitflock/base/error.h"
#include "bitflock/kernels/resample.h"

namespace bitflock {
namespace {

kernels::Resampling triangle_taps(std::int64_t from, std::int64_t to, std::int64_t begin,
                                  std::int64_t count) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double support = std::max(scale, 1.0);
  const auto centre_of = [&](std::int64_t index) {
    return (static_cast<double>(begin + index) + 0.5) * scale;
  };
  const auto nearest = [](double place) {
    return static_cast<std::int64_t>(std::floor(place + 0.5));
  };
  kernels::Resampling how;
  for (std::int64_t index = 0; index < count; ++index) {
    how.firsts.push_back(std::max<std::int64_t>(0, nearest(centre_of(index) - support)));
    how.counts.push_back(std::min(from, nearest(centre_of(index) + support)) - how.firsts.back());
  }
  how.most = std::ranges::max(how.counts);
  how.weights.resize(count * how.most);
  std::vector<double> weights(how.most);
  for (std::int64_t index = 0; index < count; ++index) {
    double total = 0;
    for (std::int64_t i = 0; i < how.counts[index]; ++i) {
      const auto source = static_cast<double>(how.firsts[index] + i);
      const double distance = (source - centre_of(index) + 0.5) * (1 / support);
      total += weights[i] = std::max(0.0, 1 - std::abs(distance));
    }
    for (std::int64_t i = 0; i < how.counts[index]; ++i) {
      how.weights[index * how.most + i] = static_cast<std::int32_t>(
          std::lround(weights[i] / total * (1 << kernels::kResampleBits)));
    }
  }
  return how;
}

}  // namespace

void Image::require_within_limit(std::int64_t height, std::int64_t width) {
  if (height <= 0 || width <= 0 || height > kMaxImagePixels / width)
    throw InputError("{} x {} pixels is outside the limit of 1 to {}", width, height,
                     kMaxImagePixels);
}

Image Image::blank(std::int64_t height, std::int64_t width, std::int64_t channels) {
  require_within_limit(height, width);
  return {height, width, channels, std::vector<std::uint8_t>(height * width * channels)};
}

void Image::paste(const Image& other, std::int64_t top, std::int64_t left) {
  const std::int64_t begin = std::max<std::int64_t>(left, 0);
  const std::int64_t count = std::min(left + other.width, width) - begin;
  if (count <= 0) return;
  for (std::int64_t row = std::max<std::int64_t>(top, 0);
       row < std::min(top + other.height, height); ++row)
    std::copy_n(other.at(row - top, begin - left), count * channels, at(row, begin));
}

void refuse_image(const std::string& name, std::string_view reason) {
  throw InputError("cannot decode image '{}': {}; replace or remove it", name, reason);
}

Image to_rgb(Image image) {
  if (image.channels == 3) return image;
  Image rgb = Image::blank(image.height, image.width, 3);
  for (std::size_t i = 0; i < rgb.pixels.size(); ++i) rgb.pixels[i] = image.pixels[i / 3];
  return rgb;
}

Image cropped(const Image& image, Box kept) {
  Image part = Image::blank(kept.height, kept.width, image.channels);
  part.paste(image, -kept.top, -kept.left);
  return part;
}

Image resize(Image image, Size size) {
  if (image.size() == size) return image;
  return resize(image, size.height, size.width, size.whole());
}

Image to_gray(Image image) {
  if (image.channels == 1) return image;
  Image gray = Image::blank(image.height, image.width, 1);
  for (std::size_t i = 0; i < gray.pixels.size(); ++i) {
    const std::uint8_t* rgb = &image.pixels[3 * i];
    // ITU-R 601 luma in 16-bit fixed point.
    gray.pixels[i] =
        static_cast<std::uint8_t>((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16);
  }
  return gray;
}

Image resize(const Image& image, std::int64_t height, std::int64_t width, Box kept) {
  const auto across = triangle_taps(image.width, width, kept.left, kept.width);
  const auto down = triangle_taps(image.height, height, kept.top, kept.height);
  const std::int64_t channels = image.channels;
  const std::int64_t first_row = down.firsts.front();
  const std::int64_t row_size = image.width * channels;

  Image narrow =
      Image::blank(down.firsts.back() + down.counts.back() - first_row, kept.width, channels);
  kernels::resample_across(
      across, channels, image.width,
      std::span(image.pixels).subspan(first_row * row_size, narrow.height * row_size),
      narrow.pixels);
  Image result = Image::blank(kept.height, kept.width, channels);
  kernels::resample_down(down, kept.width * channels, narrow.pixels, result.pixels);
  return result;
}

}  // namespace bitflock
