// Our float convolutions against LibTorch's, which float32 training uses.

#include <gmock/gmock.h>

#include "tests/support.h"

namespace bitflock {
namespace {

struct Network : TestGraph {
  Names trainable;

  std::string conv(const std::string& input, const Ints& sizes, std::int64_t groups,
                   std::int64_t stride) {
    trainable.push_back(weights(sizes, 1 / std::sqrt(9.0 * static_cast<double>(sizes[1]))));
    trainable.push_back(weights({sizes[0]}, 0.1));
    return node("Conv", {input, trainable[trainable.size() - 2], trainable.back()},
                {{"pads", Ints(4, 1)}, {"group", groups}, {"strides", Ints(2, stride)}});
  }

  explicit Network(std::string_view activation) {
    const std::string stem = node(activation, {conv("x", {20, 3, 3, 3}, 1, 2)});
    const std::string depthwise = node(activation, {conv(stem, {20, 1, 3, 3}, 20, 1)});
    const std::string sum = node("Add", {conv(depthwise, {20, 10, 3, 3}, 2, 1), stem});
    finish(conv(sum, {7, 20, 3, 3}, 1, 2));
  }
};

at::Tensor images() { return noise({3, 3, 13, 11}, 1); }

// The output, then the gradients. One gradient takes the early way out.
Tensors trained(const Network& network, const Runtime& runtime) {
  Lanes lanes(1);
  const Executor executor(network.graph, runtime, {.trainable = network.trainable});
  Parameters parameters = executor.prepare(lanes);
  at::Tensor diverted;
  executor.divert(parameters, 1, [&](const at::Tensor& gradient) { diverted = gradient; });
  const at::Tensor output = executor.run(parameters, {{"x", images()}}).front();
  Tensors by_leaf = gradients_of(output, noise(output.sizes().vec(), 2), parameters.leaves());
  by_leaf[1] = diverted;
  Tensors results = executor.backward(parameters, by_leaf, lanes);
  results.insert(results.begin(), output.detach());
  return results;
}

TEST(FloatConv, WithoutABackwardPassTakesItsActivationIn) {
  const Network network("Relu");
  const at::Tensor expected = trained(network, {}).front();
  const Runtime runtime{.cpu = kernels::this_cpu()};
  EXPECT_LT(relative_error(run_graph(network.graph, images(), runtime), expected), 1e-6);
  EXPECT_THAT(Executor(network.graph, runtime).image_steps(),
              testing::Contains("Relu").Times(runtime.cpu.vnni ? 0 : 1));
  EXPECT_TRUE(run_graph(network.graph, images() * NAN, runtime).isnan().all().item<bool>());
}

TEST(FloatConv, TrainsInBfloat16) {
  const Network network("Tanh");  // at a Relu's corner, the gradients would differ by more
  const Tensors expected = trained(network, {});
  for (const kernels::Cpu cpu : {kernels::Cpu{}, kernels::this_cpu()}) {
    const Tensors results = trained(network, {.cpu = cpu, .precision = at::kBFloat16});
    EXPECT_GT(relative_error(results.front(), expected.front()), 1e-4);
    for (std::size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(results[i].scalar_type(), at::kFloat);
      EXPECT_LT(relative_error(results[i], expected[i]), 0.02) << i;
    }
  }
}

}  // namespace
}  // namespace bitflock
