// Each fused step against the operators that it stands for.

#include <gmock/gmock.h>

#include "tests/exec/layers.h"
#include "tests/kernels/every_target.h"

namespace bitflock {
namespace {

struct Net : QuantizedLayer {
  std::string number(float value) { return builder.constant("n", at::scalar_tensor(value)); }
  std::string numbers(const Ints& values) { return builder.constant("i", int_tensor(values)); }
  std::string reals(const Ints& sizes) {
    return node("Sub", {trained(noise(sizes, ++seed, 1.5)), "x"});
  }
  std::string codes(const Ints& sizes) { return quantized(reals(sizes), scale(0.0313F), 117); }
  std::string rounded(const std::string& tensor) {
    return quantized(tensor, scale(kOutputScale), 40);
  }
  std::string layer(std::string_view op, const std::string& input, const Ints& sizes,
                    bool in_integers, const Attributes& attributes = {}) {
    const at::Tensor real = noise(sizes, ++seed, 0.15);
    std::string own = trained(real);
    if (in_integers)
      own = node(kQuantizer, {own, trained(real.abs().max() / 100)},
                 QuantizerSpec{-127, 127}.attributes());
    return node(op, {input, own}, attributes);
  }

  std::string activated(const std::string& kind, const std::string& x) {
    const auto gated = [&](const std::string& gate) { return node("Mul", {x, gate}); };
    if (kind == "SiLU") return gated(node("Sigmoid", {x}));
    if (kind == "QuickGELU") return gated(node("Sigmoid", {node("Mul", {number(1.702F), x})}));
    if (kind == "TanhGELU") return node("Gelu", {x}, {{"approximate", std::string("tanh")}});
    if (kind == "SpelledMish") return gated(node("Tanh", {node("Softplus", {x})}));
    if (kind == "SpelledGELU") {
      const std::string erf = node("Erf", {node("Div", {x, number(1.41421356F)})});
      return node("Mul", {gated(node("Add", {erf, number(1)})), number(0.5F)});
    }
    if (kind == "SpelledHardSwish") {
      const std::string ramp = node("Clip", {node("Add", {x, number(3)}), number(0), number(6)});
      return node("Div", {gated(ramp), number(6)});
    }
    return node(kind, {x});
  }
};

const Names& activations() {
  static const Names all = {"SiLU",        "QuickGELU",   "TanhGELU",  "SpelledMish",
                            "SpelledGELU", "HardSwish",   "Sigmoid",   "SpelledHardSwish",
                            "Relu",        "HardSigmoid", "LeakyRelu", "Mish"};
  return all;
}

// `steps` are the last ones. In QAT a slope is kept in a byte, and gradients may be narrow.
void expect_fused(const Net& net, const Names& steps, const Runtime& runtime) {
  const Result fused = run_with_gradients(net, runtime);
  const Result plain = run_with_gradients(net, {.integer = false});
  ASSERT_GE(fused.steps.size(), steps.size());
  EXPECT_EQ(Names(fused.steps.end() - std::ssize(steps), fused.steps.end()), steps);
  if (net.graph.nodes.back().op == kQuantizer) {
    const at::Tensor apart = ((fused.output - plain.output) / kOutputScale).abs().round();
    EXPECT_LE(apart.max().item<float>(), 1);
    EXPECT_LE(apart.mean().item<float>(), 2e-3);
  } else {
    EXPECT_LT(relative_error(fused.output, plain.output), 3e-6);
  }
  const bool is_qat = net.graph.uses(kQuantizer);
  const double most = !is_qat ? 2e-5 : runtime.gradients == Gradients::int8 ? 0.03 : 0.012;
  for (std::size_t i = 0; i < net.trainable.size(); ++i) {
    const at::Tensor& expected = plain.gradients[i];
    // A scale's gradient is a sum of many terms of either sign.
    const double terms = expected.dim() == 0 ? 30 * std::sqrt(fused.output.numel()) : 0;
    EXPECT_LE((fused.gradients[i] - expected).norm().item<double>(),
              most * (expected.norm().item<double>() + terms))
        << net.trainable[i];
  }
}

void expect_fused(const Net& net, const Names& steps) {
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
      expect_fused(net, {"Sub", net.graph.nodes[1].op});
    }
  }
}

TEST(FusedSteps, AFunctionThatOnlyResemblesAnActivationStaysItself) {
  Net net;
  const std::string silu =
      net.activated("SiLU", net.node("Mul", {net.reals({999}), net.number(9)}));
  net.finish(net.node("Min", {silu, net.number(20)}));
  expect_fused(net, {"Min"});

  Net shifted;
  const std::string x = shifted.reals({999});
  const std::string gate = shifted.node("Add", {x, shifted.trained(at::zeros({1}))});
  shifted.finish(shifted.node("Mul", {x, shifted.node("Sigmoid", {gate})}));
  expect_fused(shifted, {"Add", "Mul"});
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
    expect_fused(net, {"Quantize", "Table"});
  }
  Net net;
  const std::string x = net.codes({2, 40, 7, 9});
  const std::string gate = net.quantized(net.node("Sigmoid", {x}), net.number(1.0F / 255), 0);
  net.finish(net.rounded(net.node("Mul", {x, gate})));
  expect_fused(net, {"Quantize", "Table"});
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
    expect_fused(net, {in_integers ? "IntegerConv" : "Conv"});
  }
}

TEST(FusedSteps, AMatMulTakesItsBiasInToo) {
  for (const bool in_integers : {false, true}) {
    for (const Ints& sizes : {Ints{4, 13, 24}, Ints{5, 24}, Ints{2, 3, 5, 24}}) {
      Net net;
      const std::string input = in_integers ? net.codes(sizes) : net.reals(sizes);
      const std::string product = net.layer("MatMul", input, {24, 50}, in_integers);
      const std::string sum = net.node("Add", {net.trained(noise({50}, 5)), product});
      net.finish(net.rounded(net.activated("SpelledGELU", sum)));
      expect_fused(net, {in_integers ? "IntegerMatMul" : "MatMul"});
    }
  }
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
        expect_fused(net, {in_codes && other.size() != 3 ? "Integer" + op : op});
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
  expect_fused(net, {"Quantize", "GlobalAveragePool", "Conv", "IntegerMul"});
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
  expect_fused(net, {"Concat"});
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
  expect_fused(net, {"Concat", "Reshape", "Transpose", "Softmax"});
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
      expect_fused(net, {"Transpose", "LayerNormalization"});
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
      expect_fused(net, {"Sub", "Sub", "Attention"});
    }
  }
}

}  // namespace
}  // namespace bitflock
