// The fused batch normalization against LibTorch's.

#include "tests/kernels/every_target.h"
#include "tests/support.h"

namespace bitflock {
namespace {

// The output, mean and variance, then the gradients of an offset to the input, the gain and the
// offset.
Tensors results_of(const Ints& sizes, std::string_view activation, bool fused) {
  TestGraph net;
  const Names trainable = {net.weights(sizes, 1), net.weights({sizes[1]}, 1),
                           net.weights({sizes[1]}, 1)};
  Names inputs = {net.node("Add", {"x", trainable[0]}), trainable[1], trainable[2],
                  net.weights({sizes[1]}, 0),
                  net.builder.constant("variance", at::ones({sizes[1]}))};
  if (!fused) inputs.push_back(net.builder.constant("switch", at::zeros({})));
  net.graph.nodes.push_back(
      {std::string(kLiveBatchNorm), "", inputs, {"normal", "mean", "spread"}});
  Names operands = {"normal"};
  if (activation == "Clip")
    operands.insert(operands.end(), {net.builder.constant("low", at::full({}, -0.5)),
                                     net.builder.constant("high", at::ones({}))});
  if (activation == "Mul") operands.push_back(net.node("Sigmoid", operands));
  const std::string output = net.node(activation, operands);

  ThreadPool threads(1);
  const Executor executor(net.finish(output), {}, {{output, "mean", "spread"}, trainable});
  EXPECT_EQ(executor.image_steps().size(), fused && activation != "Tanh" ? 2 : 3);
  const Parameters parameters = executor.prepare(threads);
  Tensors results = executor.run(parameters, {{"x", noise(sizes, 1) + 30}});
  std::ranges::copy(
      executor.backward(parameters, gradients_of(results[0], noise(sizes, 2), parameters.leaves()),
                        threads),
      std::back_inserter(results));
  return results;
}

TEST(FloatNorm, IsLibTorchs) {
  kernels::on_every_target([] {
    for (const Ints& sizes :
         {Ints{3, 1, 5, 7}, {2, 8, 90, 91}, {3, 20, 5, 3}, {2, 136, 4, 5}, {1, 4, 1, 1}, {6, 5}}) {
      for (const char* activation :
           {"Relu", "LeakyRelu", "Clip", "Tanh", "Mul", "HardSwish", "Mish"}) {
        const Tensors expected = results_of(sizes, activation, false);
        const Tensors results = results_of(sizes, activation, true);
        // A value within rounding of a corner may fall on its other side.
        for (std::size_t i = 0; i < results.size(); ++i)
          EXPECT_LE((results[i] - expected[i]).norm().item<double>(),
                    (sizes.back() == 91 && i > 2 ? 2e-2 : 1e-4) * expected[i].norm().item<double>())
              << activation << sizes[1] << " " << i;
      }
    }
  });
}

}  // namespace
}  // namespace bitflock
