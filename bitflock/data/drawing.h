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

/// Its rotated box or else its box as above, and its mask or keypoints. `framing` leads from the
/// image that it was found in, of size `original`, to this one.
void draw_object(Image& image, const Object& object, const Framing& framing, Size original,
                 std::string_view caption);

}  // namespace bitflock
