#pragma once

// What the decoders share: samples of over 8 bits, and transparency.

#include <optional>

#include "bitflock/data/image.h"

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

}  // namespace bitflock
