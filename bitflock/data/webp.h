#pragma once

#include "bitflock/data/image.h"

namespace bitflock {

/// Lossy, with a quality from 0 to 100.
std::string encode_webp(const Image& image, int quality);

// Of these, an InputError gives only the reason.

/// From the first 64 bytes.
Size webp_size(std::string_view start);
/// With alpha as a fourth channel, if it has any.
Image decode_webp(std::string_view bytes);

}  // namespace bitflock
