#include "bitflock/data/collage.h"

#include <array>
#include <numbers>

#include "bitflock/data/geometry.h"

namespace bitflock {
namespace {

constexpr double kLeastVisible = 0.2;  // of an object's area
constexpr double kLeastSide = 2;
constexpr double kShift = 0.125;  // of the input's side
constexpr double kHue = 0.015;    // of a full turn
constexpr double kSaturation = 0.6;
constexpr double kBrightness = 0.35;
constexpr int kFractionBits = 16;
constexpr int kColourBits = 10;

double within(Random& random, double most) { return (2 * random.uniform() - 1) * most; }
double radians(double degrees) { return degrees * std::numbers::pi / 180; }

// Around the origin.
Affine draw_motion(const Augmentation& how, Random& random) {
  Affine motion;
  if (how.affine) {
    const double scale = 1 + within(random, how.scale);
    const double angle = radians(within(random, how.rotation));
    const double cosine = scale * std::cos(angle);
    const double sine = scale * std::sin(angle);
    motion =
        Affine{cosine, -sine, sine, cosine}.then({1, std::tan(radians(within(random, how.shear))),
                                                  std::tan(radians(within(random, how.shear))), 1});
  }
  for (std::int64_t turns = how.turn ? random.below(4) : 0; turns > 0; --turns)
    motion = motion.then({0, -1, 1, 0});
  if (how.flip && random.below(2) == 1) motion = motion.then({.xx = -1});
  if (how.vflip && random.below(2) == 1) motion = motion.then({.yy = -1});
  return motion;
}

// Turns colours around the gray axis, scales their distance from it, and scales them all.
void jitter_colours(Image& image, Random& random) {
  const double angle = 2 * std::numbers::pi * within(random, kHue);
  const double saturation = 1 + within(random, kSaturation);
  const double gain = (1 + within(random, kBrightness)) * (1 << kColourBits);
  const double along = saturation * std::cos(angle);
  const double across = saturation * std::sin(angle) * std::numbers::inv_sqrt3;
  const auto weight = [&](double share) {
    return static_cast<int>(std::lround(gain * ((1 - along) / 3 + share)));
  };
  const int own = weight(along);
  const int next = weight(-across);
  const int previous = weight(across);
  const auto mixed = [&](int a, int b, int c) {
    return static_cast<std::uint8_t>(std::clamp(
        (own * a + next * b + previous * c + (1 << (kColourBits - 1))) >> kColourBits, 0, 255));
  };
  for (std::uint8_t *pixel = image.pixels.data(), *end = pixel + image.pixels.size(); pixel != end;
       pixel += 3) {
    const auto [red, green, blue] = std::array<int, 3>{pixel[0], pixel[1], pixel[2]};
    pixel[0] = mixed(red, green, blue);
    pixel[1] = mixed(green, blue, red);
    pixel[2] = mixed(blue, red, green);
  }
}

Image gray_image(Size size) {
  Image image = Image::blank(size.height, size.width, 3);
  std::ranges::fill(image.pixels, kLetterboxGray);
  return image;
}

// A pixel's channels in fields of 20 bits, so that one multiplication weighs all three.
std::uint64_t spread(const std::uint8_t* pixel) {
  return pixel[0] | std::uint64_t{pixel[1]} << 20U | std::uint64_t{pixel[2]} << 40U;
}

// Bilinear, in 64ths of a pixel. The canvas has a gray border, so every sample has four neighbours.
Image warped(const Image& canvas, const Affine& to_canvas, Size size) {
  constexpr std::uint64_t kHalves = (1ULL | 1ULL << 20U | 1ULL << 40U) << 11U;
  const auto fixed = [](double value) { return std::llround(std::ldexp(value, kFractionBits)); };
  const Affine of_centres =
      Affine{.x0 = 0.5, .y0 = 0.5}.then(to_canvas).then({.x0 = -0.5, .y0 = -0.5});
  const std::int64_t x_step = fixed(of_centres.xx);
  const std::int64_t y_step = fixed(of_centres.yx);
  const std::int64_t row_size = 3 * canvas.width;
  const std::int64_t x_end = (canvas.width - 1) << kFractionBits;
  const std::int64_t y_end = (canvas.height - 1) << kFractionBits;
  const std::uint8_t* pixels = canvas.pixels.data();
  Image image = gray_image(size);
  for (std::int64_t row = 0; row < size.height; ++row) {
    std::int64_t x = fixed(of_centres.xy * static_cast<double>(row) + of_centres.x0);
    std::int64_t y = fixed(of_centres.yy * static_cast<double>(row) + of_centres.y0);
    std::uint8_t* out = image.at(row, 0);
    for (std::int64_t column = 0; column < size.width;
         ++column, x += x_step, y += y_step, out += 3) {
      if (x < 0 || y < 0 || x >= x_end || y >= y_end) continue;
      const std::uint8_t* in = pixels + (y >> kFractionBits) * row_size + (x >> kFractionBits) * 3;
      const std::uint64_t right = (x >> (kFractionBits - 6)) & 63;
      const std::uint64_t down = (y >> (kFractionBits - 6)) & 63;
      const auto across = [&](const std::uint8_t* at) {
        return spread(at) * (64 - right) + spread(at + 3) * right;
      };
      const std::uint64_t sum = across(in) * (64 - down) + across(in + row_size) * down + kHalves;
      for (unsigned c = 0; c < 3; ++c) out[c] = static_cast<std::uint8_t>(sum >> (20 * c + 12));
    }
  }
  return image;
}

// The pieces meet at its centre; a single one lies around that.
Piece lay_out(std::vector<Piece> pieces, Size size) {
  const bool single = pieces.size() == 1;
  Size reach = {0, 0};
  for (const Piece& piece : pieces)
    reach = {std::max(reach.height, piece.image.height), std::max(reach.width, piece.image.width)};
  // Even margins keep an unmoved piece on whole pixels of the input.
  const auto side = [&](std::int64_t piece, std::int64_t input) {
    return single ? input + 2 * std::max<std::int64_t>(0, piece - input) + 2 : 2 * piece + 2;
  };
  Piece canvas{gray_image({side(reach.height, size.height), side(reach.width, size.width)})};
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Image image = to_rgb(std::move(pieces[i].image));
    const auto start = [&](std::int64_t length, std::int64_t whole, bool before) {
      if (single) return (whole - length) / 2;
      return whole / 2 - (before ? length : 0);
    };
    const Box place = {start(image.height, canvas.image.height, i < 2),
                       start(image.width, canvas.image.width, i % 2 == 0), image.height,
                       image.width};
    canvas.image.paste(image, place.top, place.left);
    if (i == 0) canvas.to_first_piece = {.x0 = -Rect::of(place).left, .y0 = -Rect::of(place).top};
    for (Object object : pieces[i].objects) {
      Framing{Rect::of(image.size()), Rect::of(place)}.move_to_input(object);
      canvas.objects.push_back(object);
    }
  }
  return canvas;
}

void move_object(Object& object, const Affine& motion, const std::vector<std::int64_t>& flipped) {
  object.move_points([&](Point at) {
    const auto [x, y] = motion(at.x, at.y);
    return Point{x, y};
  });
  object.box = object.outline.empty() ? motion(object.box) : bounds_of(object.outline);
  // In a mirror, a left hand is a right one.
  if (motion.xx * motion.yy > motion.xy * motion.yx || flipped.size() != object.keypoints.size())
    return;
  const std::vector<Keypoint> before = object.keypoints;
  for (std::size_t i = 0; i < before.size(); ++i) object.keypoints[i] = before[flipped[i]];
}

}  // namespace

Piece collage(std::vector<Piece> pieces, Size size, const Augmentation& augmentation, Key key) {
  Random random(key);
  const bool is_mosaic = pieces.size() > 1;
  for (Piece& piece : pieces) {
    const Rect whole = Rect::of(piece.image.size());
    std::erase_if(piece.objects, [&](const Object& object) {
      return object.box.within(whole).area() < kLeastVisible * object.box.area();
    });
    for (Object& object : piece.objects) clip_to(object, whole);
  }
  const Piece canvas = lay_out(std::move(pieces), size);
  const Rect from = Rect::of(canvas.image.size());
  const Rect to = Rect::of(size);
  double shift = augmentation.affine || augmentation.crop ? kShift : 0;
  if (is_mosaic) shift = 0.5;
  const Affine to_input =
      Affine{.x0 = -from.x(), .y0 = -from.y()}
          .then(draw_motion(augmentation, random))
          .then({.x0 = to.x() + std::round(within(random, shift * to.width())),
                 .y0 = to.y() + std::round(within(random, shift * to.height()))});

  Piece result{warped(canvas.image, to_input.inverse(), size),
               {},
               to_input.inverse().then(canvas.to_first_piece)};
  if (augmentation.color) jitter_colours(result.image, random);
  for (Object object : canvas.objects) {
    move_object(object, to_input, augmentation.flipped_keypoints);
    const Rect moved = object.box;
    clip_to(object, to);
    if (std::min(object.box.width(), object.box.height()) >= kLeastSide &&
        object.box.area() >= kLeastVisible * moved.area())
      result.objects.push_back(object);
  }
  return result;
}

}  // namespace bitflock
