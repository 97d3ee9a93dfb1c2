#pragma once

// The pixels as they are stored, not yet upright. An InputError gives only the reason.

#include "bitflock/data/image.h"

namespace bitflock {

Image decode_jpeg(std::string_view bytes, Size least);
Image decode_png(std::string_view bytes);

}  // namespace bitflock
