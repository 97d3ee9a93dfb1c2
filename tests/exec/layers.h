#pragma once

// The integer path against the float simulation, one layer at a time: through several layers, one
// code that rounds the other way would change all that follows.

#include "bitflock/exec/quantizer.h"
#include "tests/support.h"

namespace bitflock {

inline constexpr float kOutputScale = 0.0213F;

struct QuantizedLayer : TestGraph {
  Names trainable;

  std::string trained(const at::Tensor& value) {
    return trainable.emplace_back(builder.constant("p", value));
  }
  std::string scale(float value) { return trained(at::scalar_tensor(value)); }
  std::string quantized(const std::string& tensor, const std::string& by, std::int64_t zero_point) {
    return node(kQuantizer, {tensor, by}, QuantizerSpec{.zero_point = zero_point}.attributes());
  }
  // A trainable offset in front makes the input's gradient visible.
  std::string input(const Ints& sizes, const std::string& by, std::int64_t zero_point) {
    return quantized(node("Add", {"x", trained(noise(sizes, ++seed))}), by, zero_point);
  }
};

struct Result {
  at::Tensor output;
  Tensors gradients;
  Names steps;
};

inline Result run_with_gradients(const QuantizedLayer& layer, const Runtime& runtime) {
  ThreadPool threads(2);
  const Executor executor(layer.graph, runtime, {.trainable = layer.trainable});
  const Parameters parameters = executor.prepare(threads);
  const at::Tensor output = executor.run(parameters, {{"x", at::zeros({1})}}).front();
  const at::Tensor incoming = noise(output.sizes().vec(), 7).to(output.device());
  Tensors gradients =
      executor.backward(parameters, gradients_of(output, incoming, parameters.leaves()), threads);
  for (at::Tensor& gradient : gradients) gradient = gradient.cpu();
  return {output.detach().cpu(), gradients, executor.image_steps()};
}

inline void expect_like_simulation(const QuantizedLayer& layer, const Runtime& runtime,
                                   const std::string& step) {
  const Result integer = run_with_gradients(layer, runtime);
  const Result simulated = run_with_gradients(layer, {.integer = false});
  EXPECT_EQ(integer.steps.back(), step);
  const at::Tensor steps_apart = ((integer.output - simulated.output) / kOutputScale).abs().round();
  EXPECT_LE(steps_apart.max().item<float>(), 1);
  EXPECT_LE(steps_apart.mean().item<float>(), 1e-3);
  for (std::size_t i = 0; i < layer.trainable.size(); ++i) {
    SCOPED_TRACE(i);
    const at::Tensor& expected = simulated.gradients[i];
    const bool in_bfloat16 = runtime.gradients != Gradients::float32;
    const double noise = runtime.gradients == Gradients::int8 ? 3 : 1;
    if (expected.dim() == 0) {
      // A scale's gradient is a sum of many terms of either sign, each kept to 1/500 of a step.
      const double terms = std::sqrt(static_cast<double>(integer.output.numel()));
      EXPECT_NEAR(
          integer.gradients[i].item<double>(), expected.item<double>(),
          (in_bfloat16 ? 0.3 * noise : 0.03) * terms + 0.01 * std::abs(expected.item<double>()));
    } else {
      EXPECT_LT(relative_error(integer.gradients[i], expected), in_bfloat16 ? 1e-2 * noise : 1e-4);
    }
  }
}

struct ConvCase {
  Ints weights;
  std::int64_t zero_point;
  std::string activation;
  Attributes attributes;
  bool per_channel = true;
};

inline QuantizedLayer conv_layer(const ConvCase& given) {
  QuantizedLayer layer;
  const std::int64_t filters = given.weights[0];
  const std::int64_t groups = Node{.attributes = given.attributes}.integer("group", 1);
  const std::string input_scale = layer.scale(0.0171F);
  const std::string input =
      layer.input({3, given.weights[1] * groups, 10, 9}, input_scale, given.zero_point);
  const at::Tensor real = noise(
      given.weights, 1, 1.5 / std::sqrt(given.weights[1] * given.weights[2] * given.weights[3]));
  // Some weights are clipped.
  const at::Tensor largest = real.flatten(1).abs().amax(1) / 70;
  const std::string weight_scale = layer.trained(given.per_channel ? largest : largest.mean());
  const std::string weights = layer.node(kQuantizer, {layer.trained(real), weight_scale},
                                         QuantizerSpec{-64, 64}.attributes());
  const std::string bias =
      layer.node(kBiasQuantizer, {layer.trained(noise({filters}, 2)), input_scale, weight_scale});
  std::string output = layer.node("Conv", {input, weights, bias}, given.attributes);
  if (given.activation == "Relu") output = layer.node("Relu", {output});
  if (given.activation == "Clip") {
    output = layer.node("Clip", {output, layer.builder.constant("low", at::scalar_tensor(-0.7)),
                                 layer.builder.constant("high", at::scalar_tensor(1.2))});
  }
  layer.finish(
      layer.quantized(output, layer.scale(kOutputScale), given.activation == "Relu" ? 0 : 120));
  return layer;
}

inline std::vector<ConvCase> conv_cases() {
  const auto group = [](std::int64_t count) {
    return std::pair<const std::string, Attribute>("group", count);
  };
  return {
      {{32, 16, 3, 3}, 0, "Relu", {{"pads", Ints(4, 1)}}},
      {{16, 32, 3, 3}, 131, "", {{"pads", Ints{0, 1, 2, 0}}}},
      {{20, 3, 7, 7}, 114, "Relu", {{"pads", Ints(4, 3)}, {"strides", Ints(2, 2)}}},
      {{32, 16, 3, 3},
       0,
       "Clip",
       {{"auto_pad", std::string("SAME_UPPER")}, {"strides", Ints(2, 2)}}},
      {{24, 40, 1, 1}, 0, "", {}, false},
      {{32, 16, 1, 1}, 9, "", {{"strides", Ints(2, 2)}}},
      {{8, 6, 3, 2}, 77, "Clip", {{"dilations", Ints{2, 3}}, {"pads", Ints(4, 2)}}},
      {{24, 1, 3, 3}, 0, "Relu", {group(24), {"pads", Ints{0, 0, 1, 1}}, {"strides", Ints(2, 2)}}},
      {{12, 5, 3, 3}, 128, "", {group(3), {"pads", Ints(4, 1)}}},
  };
}

inline void expect_convs_like_simulation(const Runtime& runtime) {
  for (const ConvCase& given : conv_cases()) {
    SCOPED_TRACE(testing::PrintToString(given.weights));
    expect_like_simulation(conv_layer(given), runtime, "IntegerConv");
  }
}

inline void expect_adds_like_simulation(const Runtime& runtime) {
  for (const Ints& other : {Ints{2, 10, 9, 7}, Ints{2, 10, 1, 1}}) {
    QuantizedLayer layer;
    const std::string left = layer.input({2, 10, 9, 7}, layer.scale(0.01713F), 101);
    const std::string sum = layer.node("Add", {left, layer.input(other, layer.scale(0.00937F), 0)});
    layer.finish(layer.quantized(layer.node("Relu", {sum}), layer.scale(kOutputScale), 0));
    expect_like_simulation(layer, runtime, "IntegerAdd");
  }
}

inline void expect_pools_like_simulation(const Runtime& runtime) {
  for (const std::string op : {"MaxPool", "GlobalAveragePool"}) {
    QuantizedLayer layer;
    const std::string scale = layer.scale(op == "MaxPool" ? kOutputScale : 0.03171F);
    const std::string pooled =
        layer.node(op, {layer.input({4, 40, 8, 7}, scale, 128)},
                   {{"kernel_shape", Ints(2, 3)}, {"strides", Ints(2, 2)}, {"pads", Ints(4, 1)}});
    layer.finish(layer.quantized(pooled, op == "MaxPool" ? scale : layer.scale(kOutputScale), 128));
    expect_like_simulation(layer, runtime, "Integer" + op);
  }
}

}  // namespace bitflock
