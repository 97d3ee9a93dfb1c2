#include "bitflock/data/image.h"

#include <algorithm>
#include <cmath>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr int kFractionBits = 22;  // Pillow's fixed point
constexpr std::int32_t kHalf = 1 << (kFractionBits - 1);

// The source pixels behind one resized pixel, along one axis.
struct Taps {
  std::int64_t first;
  std::vector<std::int32_t> weights;
};

std::vector<Taps> triangle_taps(std::int64_t from, std::int64_t to, std::int64_t begin,
                                std::int64_t count) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double support = std::max(scale, 1.0);
  std::vector<Taps> all;
  std::vector<double> weights;
  for (std::int64_t position = begin; position < begin + count; ++position) {
    const double centre = (static_cast<double>(position) + 0.5) * scale;
    const auto first =
        std::max<std::int64_t>(0, static_cast<std::int64_t>(std::floor(centre - support + 0.5)));
    const auto end = std::min(from, static_cast<std::int64_t>(std::floor(centre + support + 0.5)));
    weights.clear();
    double total = 0;
    for (std::int64_t source = first; source < end; ++source) {
      const double distance = (static_cast<double>(source) - centre + 0.5) * (1 / support);
      total += weights.emplace_back(std::max(0.0, 1 - std::abs(distance)));
    }
    Taps& taps = all.emplace_back(Taps{first, {}});
    for (const double weight : weights) {
      taps.weights.push_back(
          static_cast<std::int32_t>(std::lround(std::ldexp(weight / total, kFractionBits))));
    }
  }
  return all;
}

std::uint8_t to_pixel(std::int32_t sum) {
  return static_cast<std::uint8_t>(std::min(sum >> kFractionBits, 255));
}

}  // namespace

Image Image::blank(std::int64_t height, std::int64_t width, std::int64_t channels) {
  if (height <= 0 || width <= 0 || height > kMaxImagePixels / width) {
    throw InputError("{} x {} pixels is outside the limit of 1 to {}", width, height,
                     kMaxImagePixels);
  }
  return {height, width, channels, std::vector<std::uint8_t>(height * width * channels)};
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
  const std::vector<Taps> across = triangle_taps(image.width, width, kept.left, kept.width);
  const std::vector<Taps> down = triangle_taps(image.height, height, kept.top, kept.height);
  const std::int64_t channels = image.channels;
  const std::int64_t first_row = down.front().first;

  Image narrow = Image::blank(down.back().first + std::ssize(down.back().weights) - first_row,
                              kept.width, channels);
  auto written = narrow.pixels.begin();
  for (std::int64_t y = first_row; y < first_row + narrow.height; ++y) {
    for (const Taps& taps : across) {
      const std::uint8_t* source = &image.pixels[(y * image.width + taps.first) * channels];
      for (std::int64_t c = 0; c < channels; ++c) {
        std::int32_t sum = kHalf;
        for (std::int64_t i = 0; i < std::ssize(taps.weights); ++i)
          sum += source[i * channels + c] * taps.weights[i];
        *written++ = to_pixel(sum);
      }
    }
  }

  Image result = Image::blank(kept.height, kept.width, channels);
  written = result.pixels.begin();
  const std::int64_t row_size = kept.width * channels;
  std::vector<std::int32_t> sums(row_size);
  for (const Taps& taps : down) {
    std::ranges::fill(sums, kHalf);
    const std::uint8_t* source = &narrow.pixels[(taps.first - first_row) * row_size];
    for (const std::int32_t weight : taps.weights) {
      for (std::int32_t& sum : sums) sum += *source++ * weight;
    }
    written = std::ranges::transform(sums, written, to_pixel).out;
  }
  return result;
}

}  // namespace bitflock
