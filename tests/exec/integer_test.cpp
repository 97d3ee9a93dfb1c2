#include "tests/exec/layers.h"

namespace bitflock {
namespace {

TEST(IntegerPath, ConvolutionsMatchTheSimulation) { expect_convs_like_simulation({}); }

TEST(IntegerPath, NarrowGradientsMatchTheSimulationOnEveryKindOfCpu) {
  kernels::Cpu with_amx = kernels::this_cpu();  // which takes LibTorch's kernels
  with_amx.amx = with_amx.bfloat16 = true;
  for (const kernels::Cpu cpu : {kernels::Cpu{}, kernels::this_cpu(), with_amx}) {
    for (const Gradients gradients : {Gradients::bfloat16, Gradients::int8})
      expect_convs_like_simulation({.cpu = cpu, .gradients = gradients});
  }
}

TEST(IntegerPath, AnEarlierStepLeavesTheRandomNumbersAlone) {
  const Runtime runtime{.cpu = kernels::this_cpu(), .gradients = Gradients::int8};
  if (!runtime.has_int8_gradients()) GTEST_SKIP() << "this CPU rounds no gradient at random";
  QuantizedLayer layer = conv_layer(conv_cases().front());
  const Result before = run_with_gradients(layer, runtime);
  rename_tensor(layer.graph, "x", "negated");
  layer.graph.nodes.insert(layer.graph.nodes.begin(), {"Neg", "", {"x"}, {"negated"}});
  const Result after = run_with_gradients(layer, runtime);
  EXPECT_EQ(after.steps.size(), before.steps.size() + 1);
  for (std::size_t i = 0; i < before.gradients.size(); ++i)
    EXPECT_TRUE(after.gradients[i].equal(before.gradients[i])) << i;
}

TEST(IntegerPath, EveryKindOfCpuGivesTheSameCodes) {
  for (const ConvCase& given : conv_cases()) {
    const QuantizedLayer layer = conv_layer(given);
    EXPECT_TRUE(run_with_gradients(layer, {.cpu = kernels::this_cpu()})
                    .output.equal(run_with_gradients(layer, {}).output))
        << testing::PrintToString(given.weights);
  }
}

TEST(IntegerPath, ThisCpusKernelsDoNotSaturate) {
  QuantizedLayer layer;
  const std::string one = layer.scale(1);
  const std::string weights =
      layer.node(kQuantizer, {layer.trained(at::full({16, 64, 1, 1}, 127.0)), one},
                 QuantizerSpec{-127, 127}.attributes());
  const std::string sums = layer.node("Conv", {layer.quantized("x", one, 0), weights});
  const Graph graph = layer.finish(layer.quantized(sums, layer.scale(64 * 127), 0));
  const at::Tensor output =
      run_graph(graph, at::full({1, 64, 4, 4}, 255.0), {.cpu = kernels::this_cpu()});
  EXPECT_EQ(output.min().item<float>(), 255 * 127 * 64);
}

TEST(IntegerPath, AddsMatchTheSimulation) { expect_adds_like_simulation({}); }

TEST(IntegerPath, PoolsMatchTheSimulation) { expect_pools_like_simulation({}); }

TEST(Simulation, GradientsAreThoseOfLibTorchsLearnableFakeQuantize) {
  QuantizedLayer layer;
  // Away from the ends of the range, where the two differ on purpose by half a step.
  at::Tensor values = noise({5000}, 3, 2);
  values.masked_fill_(((values / kOutputScale).abs() - 127.5).abs() < 2, 0.1);
  const std::string sum = layer.node("Add", {"x", layer.trained(values)});
  layer.finish(layer.quantized(sum, layer.scale(kOutputScale), 128));
  const Result ours = run_with_gradients(layer, {.integer = false});

  const Tensors leaves = {values.clone().requires_grad_(),
                          at::full({1}, kOutputScale).requires_grad_()};
  const at::Tensor theirs = at::_fake_quantize_learnable_per_tensor_affine(
      leaves[0], leaves[1], at::full({1}, 128.0), 0, 255);
  const Tensors expected = gradients_of(theirs, noise({5000}, 7), leaves);
  EXPECT_LT(relative_error(ours.output, theirs), 1e-6);
  EXPECT_TRUE(ours.gradients[0].equal(expected[0]));
  EXPECT_LT(relative_error(ours.gradients[1], expected[1]), 1e-4);
}

}  // namespace
}  // namespace bitflock
