#include "bitflock/data/tiles.h"

#include "tests/support.h"

namespace bitflock {
namespace {

TEST(Tiling, TilesLieInTheImageAndTheirCoresCoverItOnce) {
  Random random(Key(1));
  for (int round = 0; round < 200; ++round) {
    const Size image{1 + random.below(900), 1 + random.below(900)};
    const Tiling tiling{
        {64 + random.below(200), 64 + random.below(200)}, 0.75 * random.uniform(), 64};
    double covered = 0;
    for (const View& view : tiling.views({image})) {
      const Box& window = view.window;
      EXPECT_GE(std::min(window.top, window.left), 0);
      EXPECT_LE(window.top + window.height, image.height);
      EXPECT_LE(window.left + window.width, image.width);
      EXPECT_GE(view.core.left, window.left);
      EXPECT_LE(view.core.bottom, window.top + window.height);
      covered += view.core.width() * view.core.height();
    }
    EXPECT_NEAR(covered, image.height * image.width, 1e-3);
  }
}

}  // namespace
}  // namespace bitflock
