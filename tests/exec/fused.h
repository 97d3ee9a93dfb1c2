#pragma once

// Small graphs for the fused steps, and their comparison with the operators that they stand for.

#include <numbers>

#include "tests/exec/layers.h"

namespace bitflock {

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
      const std::string erf = node("Erf", {node("Div", {x, number(std::numbers::sqrt2_v<float>)})});
      return node("Mul", {gated(node("Add", {erf, number(1)})), number(0.5F)});
    }
    if (kind == "SpelledHardSwish") {
      const std::string ramp = node("Clip", {node("Add", {x, number(3)}), number(0), number(6)});
      return node("Div", {gated(ramp), number(6)});
    }
    return node(kind, {x});
  }
};

inline const Names& activations() {
  static const Names all = {"SiLU",        "QuickGELU",   "TanhGELU",  "SpelledMish",
                            "SpelledGELU", "HardSwish",   "Sigmoid",   "SpelledHardSwish",
                            "Relu",        "HardSigmoid", "LeakyRelu", "Mish"};
  return all;
}

// `steps` are the last ones. In QAT a slope is kept in a byte, and gradients may be narrow.
inline void expect_fused(const Net& net, const Names& steps, const Runtime& runtime) {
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
  const double in_qat = runtime.gradients == Gradients::int8 ? 0.03 : 0.012;
  const double most = net.graph.uses(kQuantizer) ? in_qat : 2e-5;
  for (std::size_t i = 0; i < net.trainable.size(); ++i) {
    const at::Tensor& expected = plain.gradients[i];
    // A scale's gradient is a sum of many terms of either sign.
    const double terms = expected.dim() == 0 ? 30 * std::sqrt(fused.output.numel()) : 0;
    EXPECT_LE((fused.gradients[i] - expected).norm().item<double>(),
              most * (expected.norm().item<double>() + terms))
        << net.trainable[i];
  }
}

}  // namespace bitflock
