#include "bitflock/passes/passes.h"

#include "bitflock/graph/onnx_file.h"
#include "bitflock/quant/insert.h"
#include "tests/support.h"

namespace bitflock {
namespace {

std::string add_batch_norm(TestGraph& test, const std::string& input, std::int64_t channels) {
  return test.node(
      "BatchNormalization",
      {input, test.weights({channels}, 1), test.weights({channels}, 1), test.weights({channels}, 1),
       test.builder.constant("variance", noise({channels}, 9).abs())});
}

// Two convolutions that share their weights, and a classifier.
Graph small_network() {
  TestGraph test;
  const std::string shared = test.weights({4, 4, 3, 3}, 0.2);
  std::string tensor = "x";
  for (int layer = 0; layer < 2; ++layer)
    tensor = test.node("Relu", {add_batch_norm(test, test.node("Conv", {tensor, shared}), 4)});
  tensor = test.node(
      "Gemm", {test.node("Flatten", {tensor}), test.weights({16, 3}, 0.2), test.weights({3}, 1)});
  return test.finish(add_batch_norm(test, tensor, 3));
}

Graph quantized_network() {
  const Graph graph = fold_batch_norm(small_network());
  Settings settings;
  settings.set("quant.target", "onnxruntime");
  const QuantOptions options = QuantOptions::of(settings);
  const Precisions precisions = Precisions::of(graph, settings);
  const Placement placement = place_quantizers(graph, options.target, precisions);
  std::vector<Scale> scales;
  for (const ScaleGroup& group : placement)
    scales.push_back(activation_scale({{-3, 9}}, group, options));
  return insert_quantizers(graph, precisions, placement, scales, options);
}

TEST(FoldBatchNorm, KeepsTheFunctionAndLeavesItsInputAlone) {
  const Graph graph = small_network();
  const at::Tensor input = noise({2, 4, 6, 6}, 1);
  const Graph folded = fold_batch_norm(graph);
  EXPECT_FALSE(folded.uses("BatchNormalization"));
  EXPECT_LT(relative_error(run_graph(folded, input), run_graph(small_network(), input)), 1e-5);
  EXPECT_EQ(serialize_onnx(graph), serialize_onnx(small_network()));
}

TEST(FoldBatchNorm, LeavesALayerWhoseOutputIsReadTwice) {
  TestGraph test;
  const std::string sums = test.node("Conv", {"x", test.weights({4, 4, 1, 1}, 1)});
  EXPECT_TRUE(fold_batch_norm(test.finish(test.node("Add", {add_batch_norm(test, sums, 4), sums})))
                  .uses("BatchNormalization"));
}

TEST(FoldConstants, KeepsWhatDependsOnTheInputsSize) {
  TestGraph test;
  const std::string constant = test.node("Exp", {test.node("Identity", {test.weights({1}, 1)})});
  const Graph folded = fold_constants(test.finish(
      test.node("Reshape", {test.node("Mul", {"x", constant}), test.node("Shape", {"x"})})));
  EXPECT_EQ(folded.nodes.size(), 3);
  EXPECT_EQ(run_graph(folded, at::ones({7, 2})).sizes(), (at::IntArrayRef{7, 2}));
}

TEST(Freeze, TheFileComputesWhatTheWorkingGraphDid) {
  const Graph working = quantized_network();
  const Graph file = parse_onnx(serialize_onnx(freeze(working)), "test");
  const at::Tensor input = noise({8, 4, 6, 6}, 1);
  EXPECT_TRUE(run_graph(file, input).equal(run_graph(working, input, {.integer = false})));
  const Graph thawed = import_graph(file, "test");
  EXPECT_FALSE(thawed.uses("DequantizeLinear"));
  EXPECT_TRUE(run_graph(thawed, input).equal(run_graph(working, input)));
}

TEST(OnnxFile, EveryTruncationIsRefused) {
  const std::string bytes = serialize_onnx(freeze(quantized_network()));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(parse_onnx(bytes.substr(0, size), "test"), InputError) << size;
  }
}

}  // namespace
}  // namespace bitflock
