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

void draw_dot(Image& image, Point at, std::int64_t side, Colour colour) {
  fill(image, {std::llround(at.y) - side / 2, std::llround(at.x) - side / 2, side, side}, colour);
}

void draw_line(Image& image, Point from, Point to, Colour colour) {
  const std::int64_t steps =
      std::llround(std::min(std::hypot(to.x - from.x, to.y - from.y), 1e4)) + 1;
  for (std::int64_t step = 0; step <= steps; ++step) {
    const double share = static_cast<double>(step) / static_cast<double>(steps);
    draw_dot(image, {std::lerp(from.x, to.x, share), std::lerp(from.y, to.y, share)},
             image.size().longest() > 500 ? 2 : 1, colour);
  }
}

void tint(Image& image, const Object& object, const Framing& framing, Size original,
          Colour colour) {
  const Rect box = object.box.within(Rect::of(image.size()));
  for (std::int64_t x = std::llround(box.left); x < std::llround(box.right); ++x) {
    for (std::int64_t y = std::llround(box.top); y < std::llround(box.bottom); ++y) {
      const Rect source = framing.to_image(Rect::of(Box{y, x, 1, 1}));
      const std::int64_t at = static_cast<std::int64_t>(source.x()) * original.height +
                              static_cast<std::int64_t>(source.y());
      const auto run = std::ranges::upper_bound(object.mask, at, {}, &Runs::value_type::second);
      if (run == object.mask.end() || run->first > at) continue;
      std::uint8_t* pixel = image.at(y, x);
      for (std::size_t c = 0; c < colour.size(); ++c) pixel[c] = (pixel[c] + colour[c]) / 2;
    }
  }
}

void draw_keypoints(Image& image, const std::vector<Keypoint>& keypoints, Colour colour) {
  constexpr double kSeen = 0.5;
  constexpr std::size_t kOfCocosPeople = 17;
  constexpr std::array<std::pair<int, int>, 16> kLimbs = {{{0, 1},
                                                           {0, 2},
                                                           {1, 3},
                                                           {2, 4},
                                                           {5, 6},
                                                           {5, 7},
                                                           {7, 9},
                                                           {6, 8},
                                                           {8, 10},
                                                           {5, 11},
                                                           {6, 12},
                                                           {11, 12},
                                                           {11, 13},
                                                           {13, 15},
                                                           {12, 14},
                                                           {14, 16}}};
  for (const auto& [from, to] : kLimbs) {
    if (keypoints.size() == kOfCocosPeople &&
        std::min(keypoints[from].score, keypoints[to].score) > kSeen)
      draw_line(image, keypoints[from].place, keypoints[to].place, colour);
  }
  for (std::int64_t i = 0; i < std::ssize(keypoints); ++i) {
    if (keypoints[i].score > kSeen)
      draw_dot(image, keypoints[i].place, image.size().longest() > 500 ? 5 : 3,
               colour_of_class(i + 1));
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

void draw_object(Image& image, const Object& object, const Framing& framing, Size original,
                 std::string_view caption) {
  const Colour colour = colour_of_class(object.label);
  Object shown = object;
  framing.move_to_input(shown);
  if (!shown.mask.empty()) tint(image, shown, framing, original, colour);
  for (const Polygon& part : shown.outline) {
    for (std::size_t i = 0; i < part.size(); ++i)
      draw_line(image, part[i], part[(i + 1) % part.size()], colour);
  }
  if (shown.outline.empty()) draw_box(image, shown.box, colour, caption);
  draw_keypoints(image, shown.keypoints, colour);
}

}  // namespace bitflock
