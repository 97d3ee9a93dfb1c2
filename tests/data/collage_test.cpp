#include "bitflock/data/collage.h"

#include <gtest/gtest.h>

namespace bitflock {
namespace {

constexpr Size kInput = {48, 64};

// A white box on black.
Piece piece_from(Random& random) {
  Piece piece{Image::blank(36 + random.below(13), 64, 1)};
  Image white = Image::blank(10 + random.below(12), 10 + random.below(20), 1);
  std::ranges::fill(white.pixels, 255);
  const Box place = {2 + random.below(12), 2 + random.below(30), white.height, white.width};
  piece.image.paste(white, place.top, place.left);
  piece.objects = {{Rect::of(place)}};
  return piece;
}

double white_share(const Image& image, const Rect& box) {
  double white = 0;
  for (std::int64_t row = 0; row < image.height; ++row) {
    for (std::int64_t column = 0; column < image.width; ++column) {
      if (*image.at(row, column) > 128)
        white += Rect::of(Box{row, column, 1, 1}).within(box).area();
    }
  }
  return white / box.area();
}

TEST(Collage, BoxesStayOnTheirObjects) {
  const Augmentation how{.flip = true, .vflip = true, .turn = true, .affine = true, .scale = 0.4};
  std::int64_t seen = 0;
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Random random{Key(seed)};
    std::vector<Piece> pieces(seed % 2 == 0 ? 1 : 4);
    for (Piece& piece : pieces) piece = piece_from(random);
    const Piece made = collage(pieces, kInput, how, Key(seed + 100));
    for (const Object& object : made.objects) {
      EXPECT_GT(white_share(made.image, object.box), 0.8) << seed;
      const Rect around = object.box.grown(1.5).within(Rect::of(kInput));
      EXPECT_LT(white_share(made.image, around) * around.area(), 1.2 * object.box.area()) << seed;
      ++seen;
    }
  }
  EXPECT_GT(seen, 80);
}

TEST(Collage, WithoutChangesIsALetterbox) {
  const Preprocessing how{kInput.height, kInput.width, "rgb", "letterbox"};
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    Random random{Key(seed)};
    const Piece piece = piece_from(random);
    const Piece made = collage({piece}, kInput, {}, Key(seed));
    EXPECT_EQ(cropped(made.image, how.place_of(piece.image.size())).pixels,
              to_rgb(piece.image).pixels);
  }
}

}  // namespace
}  // namespace bitflock
