#include "tests/exec/fused.h"
#include "tests/kernels/every_target.h"

namespace bitflock {
namespace {

void expect_on_every_cpu(const Net& net, const Names& steps) {
  kernels::on_every_target([&] { expect_fused(net, steps, {}); });
  for (const Gradients gradients : {Gradients::bfloat16, Gradients::int8})
    expect_fused(net, steps, {.cpu = kernels::this_cpu(), .gradients = gradients});
}

TEST(FusedSteps, AnActivationInAnySpellingIsOneStep) {
  for (const std::string& kind : activations()) {
    SCOPED_TRACE(kind);
    for (const bool rounds : {false, true}) {
      Net net;
      const std::string result = net.activated(kind, net.reals({3, 21, 7, 9}));
      net.finish(rounds ? net.rounded(result) : result);
      expect_on_every_cpu(net, {"Sub", net.graph.nodes[1].op});
    }
  }
}

TEST(FusedSteps, AFunctionThatOnlyResemblesAnActivationStaysItself) {
  Net net;
  const std::string silu =
      net.activated("SiLU", net.node("Mul", {net.reals({999}), net.number(9)}));
  net.finish(net.node("Min", {silu, net.number(20)}));
  expect_on_every_cpu(net, {"Min"});

  Net shifted;
  const std::string x = shifted.reals({999});
  const std::string gate = shifted.node("Add", {x, shifted.trained(at::zeros({1}))});
  shifted.finish(shifted.node("Mul", {x, shifted.node("Sigmoid", {gate})}));
  expect_on_every_cpu(shifted, {"Add", "Mul"});
}

TEST(FusedSteps, ActivationsAreRightFarFromZero) {
  const at::Tensor far = at::tensor({-1e30F, -1e6F, -90.0F, 0.0F, 90.0F, 1e6F, 1e30F, NAN});
  for (const std::string& kind : activations()) {
    Net net;
    const Graph graph = net.finish(net.activated(kind, "x"));
    EXPECT_TRUE(
        run_graph(graph, far).allclose(run_graph(graph, far, {.integer = false}), 1e-5, 1e-6, true))
        << kind;
  }
}

TEST(FusedSteps, BetweenQuantizersAnyFunctionIsATable) {
  Names kinds = activations();
  kinds.insert(kinds.end(), {"Softsign", "Elu"});
  for (const std::string& kind : kinds) {
    SCOPED_TRACE(kind);
    Net net;
    net.finish(net.rounded(net.activated(kind, net.codes({3, 21, 7, 9}))));
    expect_on_every_cpu(net, {"Quantize", "Table"});
  }
  Net net;
  const std::string x = net.codes({2, 40, 7, 9});
  const std::string gate = net.quantized(net.node("Sigmoid", {x}), net.number(1.0F / 255), 0);
  net.finish(net.rounded(net.node("Mul", {x, gate})));
  expect_on_every_cpu(net, {"Quantize", "Table"});
}

TEST(FusedSteps, ALayerTakesItsActivationAndQuantizerIn) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Random random{Key(seed)};
    const bool in_integers = seed % 2 == 0;
    const std::int64_t channels = 3 + random.below(30);
    const std::int64_t kernel = 1 + 2 * random.below(seed % 3 == 0 ? 4 : 2);
    const std::int64_t groups = seed % 3 == 0 ? channels : 1;
    Net net;
    const Ints sizes = {3, channels, 9, 11};
    const std::string input = in_integers ? net.codes(sizes) : net.reals(sizes);
    const std::string result = net.activated(
        activations()[random.below(7)],
        net.layer("Conv", input, {groups > 1 ? channels : 20, channels / groups, kernel, kernel},
                  in_integers,
                  {{"group", groups},
                   {"pads", Ints(4, kernel / 2)},
                   {"strides", Ints(2, 1 + random.below(2))}}));
    net.finish(seed % 4 < 2 ? net.rounded(result) : result);
    expect_on_every_cpu(net, {in_integers ? "IntegerConv" : "Conv"});
  }
}

TEST(FusedSteps, AMatMulTakesItsBiasInToo) {
  for (const bool in_integers : {false, true}) {
    for (const Ints& sizes : {Ints{4, 13, 24}, Ints{5, 24}, Ints{2, 3, 5, 24}}) {
      Net net;
      const std::string input = in_integers ? net.codes(sizes) : net.reals(sizes);
      const std::string product = net.layer("MatMul", input, {24, 50}, in_integers);
      const std::string step = net.number(0.01F);
      const std::string sum = net.node(
          "Add", {net.node(kBiasQuantizer, {net.trained(noise({50}, 5)), step, step}), product});
      net.finish(net.rounded(net.activated("SpelledGELU", sum)));
      expect_on_every_cpu(net, {in_integers ? "IntegerMatMul" : "MatMul"});
    }
  }
}

// As in the second stage of a detector that has found nothing.
TEST(FusedSteps, TakeABatchWithoutSamples) {
  Net net;
  const std::string dense = net.activated("SiLU", net.layer("Conv", "x", {16, 16, 3, 3}, false));
  const std::string map =
      net.layer("Conv", dense, {16, 1, 3, 3}, false, {{"group", std::int64_t{16}}});
  const std::string means = net.node("Flatten", {net.node("GlobalAveragePool", {map})});
  const Graph graph = net.finish(net.node("Softmax", {net.layer("MatMul", means, {16, 5}, false)}));
  for (const kernels::Cpu cpu : {kernels::Cpu{}, kernels::this_cpu()})
    EXPECT_EQ(run_graph(graph, at::zeros({0, 16, 9, 9}), {.cpu = cpu}).sizes(), Ints({0, 5}));
}

TEST(FusedSteps, AddAndMulTakeAnyPairOfShapes) {
  const Ints map = {3, 20, 6, 7};
  for (const std::string op : {"Add", "Mul"}) {
    for (const Ints& other : {map, Ints{3, 20, 1, 1}, Ints{20, 1, 1}, Ints{3, 1, 6, 7}, Ints{7}}) {
      for (const bool in_codes : {false, true}) {
        SCOPED_TRACE(op + testing::PrintToString(other));
        Net net;
        Names inputs = {in_codes ? net.codes(map) : net.reals(map), net.reals(other)};
        if (other.size() == 3) std::ranges::reverse(inputs);
        const std::string result = net.node(op, inputs);
        net.finish(in_codes ? net.rounded(result) : net.activated("SiLU", result));
        expect_on_every_cpu(net, {in_codes && other.size() != 3 ? "Integer" + op : op});
      }
    }
  }
}

TEST(FusedSteps, SqueezeAndExciteStaysInBytes) {
  Net net;
  const std::string map = net.codes({3, 24, 9, 9});
  const std::string means = net.node("GlobalAveragePool", {map});
  const std::string gate =
      net.activated("HardSigmoid", net.layer("Conv", means, {24, 24, 1, 1}, false));
  net.finish(net.rounded(net.node("Mul", {map, gate})));
  expect_on_every_cpu(net, {"Quantize", "GlobalAveragePool", "Conv", "IntegerMul"});
}

TEST(FusedSteps, CodesStayCodesThroughSplitSliceMaxPoolAndConcat) {
  const Attributes channels = {{"axis", std::int64_t{1}}};
  Net net;
  const std::string map = net.codes({2, 24, 6, 7});
  net.graph.nodes.push_back({"Split", "", {map}, {"left", "right"}, channels});
  const std::string pooled =
      net.node("MaxPool", {"right"}, {{"kernel_shape", Ints(2, 3)}, {"pads", Ints(4, 1)}});
  const std::string part =
      net.node("Slice", {map, net.numbers({3}), net.numbers({8}), net.numbers({1})});
  const Names parts = {"left", pooled, net.reals({2, 17, 6, 7}), part};
  net.finish(net.rounded(net.node("Concat", parts, channels)));
  expect_on_every_cpu(net, {"Concat"});
}

TEST(FusedSteps, ADetectorsHeadKeepsItsChannelsInnermost) {
  Net net;
  Names levels;
  for (const std::int64_t side : {6, 3}) {
    const std::string map = net.layer("Conv", net.reals({2, 8, side, side}), {64, 8, 1, 1}, false);
    levels.push_back(net.node("Reshape", {map, net.numbers({2, 64, -1})}));
  }
  const std::string all = net.node("Concat", levels, {{"axis", std::int64_t{2}}});
  const std::string bins =
      net.node("Transpose", {net.node("Reshape", {all, net.numbers({2, 4, 16, -1})})},
               {{"perm", Ints{0, 2, 1, 3}}});
  net.finish(net.node("Softmax", {bins}, {{"axis", std::int64_t{1}}}));
  expect_on_every_cpu(net, {"Concat", "Reshape", "Transpose", "Softmax"});
  EXPECT_EQ(run_with_gradients(net, {}).output.stride(1), 1);
}

TEST(FusedSteps, LayerNormalizationIsOneStepWithItsQuantizer) {
  for (const std::int64_t channels : {5, 40, 192}) {
    for (const bool rounds : {false, true}) {
      Net net;
      const std::string tokens =
          net.node("Transpose", {net.reals({2, channels, 5, 7})}, {{"perm", Ints{0, 2, 3, 1}}});
      const std::string result =
          net.node("LayerNormalization",
                   {tokens, net.trained(noise({channels}, 3)), net.trained(noise({channels}, 4))});
      net.finish(rounds ? net.rounded(result) : result);
      expect_on_every_cpu(net, {"Transpose", "LayerNormalization"});
    }
  }
}

TEST(FusedSteps, AttentionIsOneStep) {
  // The last ones broadcast, and so fall back on the operators.
  for (const auto& [queries, keys] : {std::pair(Ints{2, 3, 17, 8}, Ints{2, 3, 8, 21}),
                                      std::pair(Ints{2, 50, 20}, Ints{2, 20, 21}),
                                      std::pair(Ints{2, 3, 17, 8}, Ints{1, 3, 8, 21})}) {
    for (const bool in_qat : {false, true}) {
      Net net;
      const std::string scaled =
          net.node("Mul", {in_qat ? net.codes(queries) : net.reals(queries), net.number(0.4F)});
      const std::string scores =
          net.node("Div", {net.node("MatMul", {scaled, net.reals(keys)}), net.number(2)});
      const std::string weights = net.node("Softmax", {scores});
      Ints values = keys;
      values.end()[-2] = 21;
      values.back() = 12;
      net.finish(net.node("MatMul", {weights, net.reals(values)}));
      expect_on_every_cpu(net, {"Sub", "Sub", "Attention"});
    }
  }
}

TEST(FusedSteps, AttentionTakesAMaskOrALearnedBias) {
  for (const Ints& sizes : {Ints{17, 21}, {3, 17, 21}, {2, 1, 1, 21}, {21}, {2, 3, 17, 21}}) {
    for (const bool learns : {false, true}) {
      Net net;
      const at::Tensor biases = noise(sizes, 40);
      const std::string mask =
          learns ? net.trained(biases)
                 : net.builder.constant("mask", biases.masked_fill(biases > 1, -INFINITY));
      const std::string scores =
          net.node("MatMul", {net.reals({2, 3, 17, 8}), net.reals({2, 3, 8, 21})});
      const std::string masked = net.node("Add", {net.node("Div", {scores, net.number(3)}), mask});
      net.finish(net.node("MatMul", {net.node("Softmax", {masked}), net.reals({2, 3, 21, 12})}));
      expect_on_every_cpu(net, {"Sub", "Sub", "Attention"});
    }
  }
}

TEST(FusedSteps, AttentionMayHaveItsTokensLast) {
  Net net;
  const std::string scores =
      net.node("MatMul", {net.reals({2, 3, 17, 8}), net.codes({2, 3, 8, 21})});
  const std::string weights = net.node("Softmax", {net.node("Mul", {scores, net.number(0.3F)})});
  const std::string turned = net.node("Transpose", {weights}, {{"perm", Ints{0, 1, 3, 2}}});
  net.finish(net.node("MatMul", {net.reals({2, 3, 12, 21}), turned}));
  expect_on_every_cpu(net, {"Sub", "Attention"});
}

TEST(FusedSteps, UpsamplingStaysInBytes) {
  // The last scales repeat no pixels, and so fall back on the operator.
  for (const auto& [down, across] : {std::pair(2.0F, 2.0F), {1.0F, 3.0F}, {1.5F, 2.0F}}) {
    for (const bool in_bytes : {false, true}) {
      Net net;
      const std::string image = in_bytes ? net.codes({2, 19, 4, 5}) : net.reals({2, 19, 4, 5});
      const std::string large = net.node(
          "Resize", {image, "", net.builder.constant("s", at::tensor({1.0F, 1.0F, down, across}))},
          {{"coordinate_transformation_mode", std::string("asymmetric")},
           {"nearest_mode", std::string("floor")}});
      net.finish(in_bytes ? net.rounded(large) : large);
      expect_on_every_cpu(net, {in_bytes ? "IntegerResize" : "Resize"});
    }
  }
}

}  // namespace
}  // namespace bitflock
