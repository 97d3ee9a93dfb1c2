#pragma once

// What the decoders share: samples of over 8 bits, and transparency.

#include <optional>

#include "bitflock/data/raster.h"

namespace bitflock {

/// As `decode_image`, but a 16-bit sample of `white` becomes 255. With 0, that is 65535.
Image decode_image(std::string_view bytes, const std::string& name, Size least, double white);

/// Of an image of over 8 bits.
struct DeepSamples {
  std::vector<float> values;     // some of its colours' samples
  double highest;                // that its type has; 1 for floats
  double white;                  // as it is read without data.white
  std::optional<double> stated;  // the highest value, if the file says that it is a lower one
};

/// The level from 0 to 255 of a sample.
inline std::uint8_t level_of(double sample, double gain) {
  const double level = sample * gain + 0.5;
  return static_cast<std::uint8_t>(level > 0 ? std::min(level, 255.0) : 0);
}

// These take an image whose last channel is alpha.

Image without_alpha(const Image& image);
/// As a viewer shows it: on white, or on black if all that it has is white.
Image on_ground(const Image& image);

// The pixels as they are stored, not yet upright. An InputError gives only the reason.

Image decode_jpeg(std::string_view bytes, Size least);
/// With alpha as the last of two or four channels, if it has any. `white` is as in `decode_image`.
Image decode_png(std::string_view bytes, double white);
/// Of a file of 16 bits.
DeepSamples some_png_samples(std::string_view bytes);

// Windows bitmaps of 1 to 32 bits, plain or run-length coded. An InputError gives only the reason.

/// From the file's first 26 bytes.
Size bmp_size(std::string_view start);

Raster decode_bmp_raster(std::string_view bytes);

/// Lossy, with a quality from 0 to 100.
std::string encode_webp(const Image& image, int quality);

// Of these, an InputError gives only the reason.

/// From the first 64 bytes.
Size webp_size(std::string_view start);
/// With alpha as a fourth channel, if it has any.
Image decode_webp(std::string_view bytes);

}  // namespace bitflock
