#include "bitflock/exec/curves.h"

#include <ATen/ops/silu.h>

#include "bitflock/quant/ranges.h"
#include "tests/support.h"

namespace bitflock {
namespace {

TEST(Curve, IsAllThatReadsATensorValueByValue) {
  TestGraph silu;
  const std::string gated = silu.node("Mul", {"x", silu.node("Sigmoid", {"x"})});
  const Graph graph = silu.finish(silu.node("Softmax", {gated}));
  const Curve curve = Curve::after(graph, Links(graph), "x").value_or(Curve{});
  ASSERT_EQ(curve.nodes.size(), 2);
  EXPECT_TRUE(curve.formula(graph)(noise({99}, 1)).allclose(at::silu(noise({99}, 1))));

  TestGraph mixed;
  const Graph other =
      mixed.finish(mixed.node("Mul", {mixed.node("Softmax", {"x"}), mixed.node("Sigmoid", {"x"})}));
  EXPECT_FALSE(Curve::after(other, Links(other), "x"));
}

TEST(Curve, ARangeLeavesOutWhatItFlattens) {
  Histogram histogram{{-30, 10}, Ints(400, 1000)};
  EXPECT_LT(mse_range(histogram, 256).min, -29);
  for (int edge = 0; edge <= 400; ++edge) {
    const double x = -30 + edge / 10.0;
    histogram.response.push_back(x * std::clamp(x / 6 + 0.5, 0.0, 1.0));
  }
  EXPECT_NEAR(mse_range(histogram, 256).min, -3, 0.11);
  EXPECT_NEAR(mse_range(histogram, 256).max, 10, 0.11);
}

}  // namespace
}  // namespace bitflock
