#include <gmock/gmock.h>

#include "tests/support.h"

namespace bitflock {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Executor, RunsAnyPartOfAGraph) {
  TestGraph test;
  const std::string first = test.node("Exp", {"x"});
  const std::string second = test.node("Sqrt", {first});
  const Graph graph = test.finish(test.node("Tanh", {second}));
  ThreadPool threads(1);
  const Executor executor(graph, {}, {.wanted = {second}, .fed = {first}});
  EXPECT_THAT(executor.image_steps(), ElementsAre("Sqrt"));
  EXPECT_EQ(executor.run(executor.prepare(threads), {{first, at::full({1}, 9.0)}})[0].item<float>(),
            3);
}

TEST(Executor, ChainsGradientsThroughTheParameterSide) {
  TestGraph test;
  const std::string weights = test.weights({4}, 1);
  const std::string scaled = test.node("Mul", {"x", test.node("Tanh", {weights})});
  const Graph graph = test.finish(test.node("Add", {scaled, weights}));
  ThreadPool threads(3);
  const Executor executor(graph, {}, {.trainable = {weights}});
  EXPECT_THAT(executor.image_steps(), ElementsAre("Mul", "Add"));
  const Parameters parameters = executor.prepare(threads);
  const at::Tensor input = noise({4}, 1);
  const Tensors by_leaf =
      gradients_of(executor.run(parameters, {{"x", input}})[0], at::ones({4}), parameters.leaves());
  const at::Tensor expected = input * (1 - graph.initializers.at(weights).tanh().square()) + 1;
  EXPECT_LT(relative_error(executor.backward(parameters, by_leaf, threads)[0], expected), 1e-6);
}

TEST(Executor, NamesTheNodeThatCannotRun) {
  TestGraph test;
  const Graph graph =
      test.finish(test.builder.node("Conv", "stem", {"x", test.weights({4, 3, 1, 1}, 1)}));
  EXPECT_THAT(error_of([&] { run_graph(graph, at::zeros({1, 5, 2, 2})); }),
              HasSubstr("node 'stem' (Conv)"));
}

TEST(Executor, RefusesAnAxisOfAScalar) {
  for (const std::string op : {"DequantizeLinear", "Gather"}) {
    TestGraph test;
    const Graph graph = test.finish(test.node(
        op, {"x", test.builder.constant("pair", at::zeros({2}))}, {{"axis", std::int64_t{0}}}));
    EXPECT_THAT(error_of([&] { run_graph(graph, at::scalar_tensor(1)); }), HasSubstr("cannot run"));
  }
}

Graph with_baked_batch(std::int64_t batch, bool mixes_images) {
  TestGraph test;
  test.graph.inputs[0].shape = {{{batch}, {1}, {2}, {3}}};
  const std::string rows =
      test.node("Reshape", {"x", test.builder.constant("shape", int_tensor({batch, -1}))});
  return test.finish(mixes_images ? test.node("Sub", {rows, test.node("ReduceMean", {rows})})
                                  : rows);
}

TEST(Batching, ABakedBatchIsLiftedOnlyWhereThatChangesNothing) {
  ThreadPool threads(1);
  const at::Tensor input = noise({5, 1, 2, 3}, 1);
  for (const auto& [batch, mixes_images] :
       {std::pair{1, false}, std::pair{2, false}, std::pair{1, true}}) {
    const Graph graph = with_baked_batch(batch, mixes_images);
    const Batching batching = probe_batching(graph, {}, {{"x", input.slice(0, 0, 1)}}, threads);
    EXPECT_EQ(batching.all_at_once, !mixes_images);
    const at::Tensor rows = input.flatten(1);
    EXPECT_LT(relative_error(run_graph(graph, input, {.batching = batching}),
                             mixes_images ? rows - rows.mean(1, true) : rows),
              1e-6);
  }
}

TEST(ThreadPool, ThrowsTheFailureOfTheLowestIndexAndStaysUsable) {
  ThreadPool threads(4);
  for (int repeat = 0; repeat < 50; ++repeat) {
    const auto fail_from_7 = [](std::int64_t index) {
      if (index >= 7) throw RunError("{}", index);
    };
    EXPECT_EQ(error_of([&] { threads.for_each(100, fail_from_7); }), "7");
    std::vector<int> calls(100);
    threads.for_each(100, [&](std::int64_t index) { ++calls[index]; });
    EXPECT_EQ(calls, std::vector<int>(100, 1));
  }
}

}  // namespace
}  // namespace bitflock
