#pragma once

#include "bitflock/data/image.h"

namespace bitflock {

/// Lossy, with a quality from 0 to 100.
std::string encode_webp(const Image& image, int quality);
/// An InputError gives only the reason.
Image decode_webp(std::string_view bytes);

}  // namespace bitflock
