// Our float convolutions against LibTorch's.

#include <gmock/gmock.h>

#include "tests/kernels/every_target.h"
#include "tests/support.h"

namespace bitflock {
namespace {

struct ConvNetwork : TestGraph {
  Names trainable;

  std::string conv(const std::string& input, const Ints& sizes, std::int64_t groups,
                   std::int64_t stride) {
    trainable.push_back(weights(sizes, 1 / std::sqrt(9.0 * static_cast<double>(sizes[1]))));
    trainable.push_back(weights({sizes[0]}, 0.1));
    return node("Conv", {input, trainable[trainable.size() - 2], trainable.back()},
                {{"pads", Ints(4, 1)}, {"group", groups}, {"strides", Ints(2, stride)}});
  }

  explicit ConvNetwork(std::string_view activation) {
    const std::string stem = node(activation, {conv("x", {20, 3, 3, 3}, 1, 2)});
    const std::string depthwise = node(activation, {conv(stem, {20, 1, 3, 3}, 20, 1)});
    const std::string sum = node("Add", {conv(depthwise, {20, 10, 3, 3}, 2, 1), stem});
    finish(conv(sum, {7, 20, 3, 3}, 1, 2));
  }
};

at::Tensor images() { return noise({3, 3, 13, 11}, 1); }

// The output, then the gradients. One gradient takes the early way out.
Tensors trained(const ConvNetwork& network, const Runtime& runtime) {
  ThreadPool threads(1);
  const Executor executor(network.graph, runtime, {.trainable = network.trainable});
  Parameters parameters = executor.prepare(threads);
  at::Tensor diverted;
  executor.divert(parameters, 1, [&](const at::Tensor& gradient) { diverted = gradient; });
  const at::Tensor output = executor.run(parameters, {{"x", images()}}).front();
  Tensors by_leaf = gradients_of(output, noise(output.sizes().vec(), 2), parameters.leaves());
  by_leaf[1] = diverted;
  Tensors results = executor.backward(parameters, by_leaf, threads);
  results.insert(results.begin(), output.detach());
  return results;
}

TEST(FloatConv, TakesItsActivationIn) {
  const ConvNetwork network("Relu");
  const at::Tensor expected = trained(network, {.integer = false}).front();
  const Runtime runtime{.cpu = kernels::this_cpu()};
  EXPECT_LT(relative_error(run_graph(network.graph, images(), runtime), expected), 1e-6);
  EXPECT_THAT(Executor(network.graph, runtime).image_steps(), testing::Contains("Relu").Times(0));
  EXPECT_TRUE(run_graph(network.graph, images() * NAN, runtime).isnan().all().item<bool>());
}

TEST(FloatConv, TrainsInFloat32AsLibTorchDoes) {
  struct Layer {
    std::int64_t channels, filters, kernel, stride, groups;
  };
  const std::vector<Layer> layers = {
      {3, 4, 1, 1, 1}, {8, 7, 1, 1, 1}, {5, 136, 1, 1, 1},  {140, 24, 1, 1, 1}, {16, 32, 3, 1, 1},
      {6, 5, 3, 2, 1}, {6, 9, 1, 2, 1}, {20, 20, 5, 2, 20}, {80, 64, 3, 1, 1},  {144, 16, 3, 1, 1}};
  const auto compare = [](const Layer& layer, const Runtime& runtime) {
    TestGraph net;
    const Ints sizes = {3, layer.channels, 13, 11};
    const Names names = {
        net.weights(sizes, 1),
        net.weights({layer.filters, layer.channels / layer.groups, layer.kernel, layer.kernel}, 1),
        net.weights({layer.filters}, 1)};
    const Graph graph =
        net.finish(net.node("Conv", {net.node("Add", {"x", names[0]}), names[1], names[2]},
                            {{"pads", Ints(4, layer.kernel / 2)},
                             {"group", layer.groups},
                             {"strides", Ints(2, layer.stride)}}));
    Tensors leaves;
    for (const std::string& name : names)
      leaves.push_back(graph.initializers.at(name).clone().requires_grad_());
    const at::Tensor expected = at::conv2d(leaves[0], leaves[1], leaves[2], layer.stride,
                                           layer.kernel / 2, 1, layer.groups);
    const at::Tensor incoming = noise(expected.sizes().vec(), 2);

    ThreadPool threads(1);
    const Executor executor(graph, runtime, {.trainable = names});
    const Parameters parameters = executor.prepare(threads);
    const at::Tensor output = executor.run(parameters, {{"x", at::zeros(sizes)}}).front();
    EXPECT_LT(relative_error(output, expected), 1e-5) << layer.filters;
    const Tensors ours =
        executor.backward(parameters, gradients_of(output, incoming, parameters.leaves()), threads);
    const Tensors theirs = gradients_of(expected, incoming, leaves);
    for (std::size_t i = 0; i < ours.size(); ++i)
      EXPECT_LT(relative_error(ours[i], theirs[i]), 1e-5) << layer.filters << " " << i;
  };
  for (const Layer& layer : layers) {
    compare(layer, {.cpu = kernels::this_cpu()});
    kernels::on_every_target([&] { compare(layer, {}); });
  }
}

TEST(FloatConv, TrainsInBfloat16) {
  const ConvNetwork network("Tanh");  // at a Relu's corner, the gradients would differ by more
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
