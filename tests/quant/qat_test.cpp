#include "bitflock/quant/qat.h"

#include "bitflock/exec/quantizer.h"
#include "tests/support.h"

namespace bitflock {
namespace {

TEST(Dampening, PullsWeightsOfFewBitsTowardsTheirCodesAndFlipsNone) {
  for (const std::int64_t high : {7, 127}) {
    TestGraph layer;
    const QuantizerSpec spec{-high, high};
    const std::string name = layer.weights({4, 30}, 0.2);
    const at::Tensor scale = at::full({4}, 0.1F);
    const std::string rounded =
        layer.node(kQuantizer, {name, layer.builder.constant("s", scale)}, spec.attributes());
    const Graph graph =
        layer.finish(layer.node("Gemm", {"x", rounded}, {{"transB", std::int64_t{1}}}));
    const Trainable weights = qat_trainables(graph, FrozenLayers(graph, {}), {true, 0.001}).front();
    ASSERT_EQ(static_cast<bool>(weights.damp), high == 7);
    if (!weights.damp) continue;

    const Executor executor(graph, {}, {.trainable = {name}});
    const at::Tensor& before = graph.initializers.at(name);
    const at::Tensor nearest = quantize_to_codes(before, scale, spec) * 0.1F;
    weights.damp(executor, 0.5 / 7);
    EXPECT_TRUE(executor.initializer(name).allclose((before + nearest) / 2, 0, 1e-6));
  }
}

}  // namespace
}  // namespace bitflock
