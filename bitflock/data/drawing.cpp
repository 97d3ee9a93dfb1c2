#include "bitflock/data/drawing.h"

#include <cctype>
#include <cmath>
#include <numbers>

namespace bitflock {
namespace {

// Three dots by five: an octal digit for each row, from the top.
constexpr std::string_view kLetters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr std::array<unsigned, kLetters.size()> kGlyphs = {
    075557, 026227, 071747, 071317, 055711, 074717, 074757, 071122, 075757, 075717, 025755, 065656,
    034443, 065556, 074647, 074644, 034553, 055755, 072227, 011152, 055655, 044447, 057755, 065555,
    025552, 065644, 025573, 065655, 034216, 072222, 055557, 055552, 055775, 055255, 055222, 071247};

void fill(Image& image, Box box, Colour colour) {
  for (std::int64_t row = std::max<std::int64_t>(box.top, 0);
       row < std::min(box.top + box.height, image.height); ++row) {
    for (std::int64_t column = std::max<std::int64_t>(box.left, 0);
         column < std::min(box.left + box.width, image.width); ++column)
      std::ranges::copy(colour, image.at(row, column));
  }
}

void write(Image& image, std::int64_t top, std::int64_t left, std::int64_t dot,
           std::string_view text) {
  for (const unsigned char letter : text) {
    const std::size_t found = kLetters.find(static_cast<char>(std::toupper(letter)));
    for (unsigned place = 0; place < 15 && found != std::string_view::npos; ++place) {
      if ((kGlyphs[found] >> (14 - place) & 1U) != 0)
        fill(image, {top + place / 3 * dot, left + place % 3 * dot, dot, dot}, {0, 0, 0});
    }
    left += 4 * dot;
  }
}

}  // namespace

Colour colour_of_class(std::int64_t label) {
  const double hue = static_cast<double>(label) / std::numbers::phi;
  Colour colour;
  for (int c = 0; c < 3; ++c)
    colour[c] =
        static_cast<std::uint8_t>(165 + 90 * std::cos(2 * std::numbers::pi * (hue - c / 3.0)));
  return colour;
}

void draw_box(Image& image, const Rect& box, Colour colour, std::string_view caption) {
  const std::int64_t dot = image.size().longest() > 1000 ? 3 : 2;
  const std::int64_t line = dot - 1 + (image.size().longest() > 500 ? 1 : 0);
  const Box at = {std::llround(box.top), std::llround(box.left), std::llround(box.height()),
                  std::llround(box.width())};
  for (const std::int64_t top : {at.top, at.top + at.height - line})
    fill(image, {top, at.left, line, at.width}, colour);
  for (const std::int64_t left : {at.left, at.left + at.width - line})
    fill(image, {at.top, left, at.height, line}, colour);
  // Captions would bury a field of small objects.
  const std::int64_t length = (4 * std::ssize(caption) + 1) * dot;
  if (length > 3 * at.width) return;
  const std::int64_t top = std::max<std::int64_t>(0, at.top - 7 * dot);
  const std::int64_t left = std::max<std::int64_t>(0, std::min(at.left, image.width - length));
  fill(image, {top, left, 7 * dot, length}, colour);
  write(image, top + dot, left + dot, dot, caption);
}

}  // namespace bitflock
