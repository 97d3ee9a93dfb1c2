#pragma once

// The pixels as they are stored, not yet upright. An InputError gives only the reason.

#include "bitflock/data/image_formats.h"

namespace bitflock {

Image decode_jpeg(std::string_view bytes, Size least);
/// With alpha as the last of two or four channels, if it has any. `white` is as in `decode_image`.
Image decode_png(std::string_view bytes, double white);
/// Of a file of 16 bits.
DeepSamples some_png_samples(std::string_view bytes);

}  // namespace bitflock
