#pragma once

#include <array>

#include "bitflock/data/objects.h"

namespace bitflock {

using Colour = std::array<std::uint8_t, 3>;

/// Bright, and far from those of the classes next to it.
Colour colour_of_class(std::int64_t label);

/// An outline on an RGB image, under a caption if the box is wide enough for some of it. The
/// caption is drawn in capitals, with a gap for all but ASCII letters and digits.
void draw_box(Image& image, const Rect& box, Colour colour, std::string_view caption);

}  // namespace bitflock
