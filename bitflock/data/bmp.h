#pragma once

// Windows bitmaps of 1 to 32 bits, plain or run-length coded. An InputError gives only the reason.

#include "bitflock/data/raster.h"

namespace bitflock {

/// From the file's first 26 bytes.
Size bmp_size(std::string_view start);

Raster decode_bmp_raster(std::string_view bytes);

}  // namespace bitflock
