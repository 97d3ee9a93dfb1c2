#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "bitflock/codec/distributions.h"
#include "bitflock/codec/integer_layer.h"
#include "bitflock/codec/tables.h"
#include "bitflock/kernels/exact_product.h"
#include "bitflock/zoo/codecs.h"
#include "tests/kernels/every_target.h"
#include "tests/support.h"

namespace bitflock {
namespace {

Graph small_codec() { return with_tables(build_codec(CodecKind::context, {19, 6}, Key(1))); }

TEST(Rans, GivesBackAnyValueInLittleMoreThanItsInformation) {
  const Tables tables = Tables::stored_in(small_codec());
  Random random(Key(2));
  std::vector<std::pair<std::int32_t, const Table*>> symbols;
  double information = 0;
  for (int i = 0; i < 20000; ++i) {
    const double scale = 0.11 * std::exp(7.7 * random.uniform());
    const double value = std::round(scale * random.normal());
    const auto beyond = [&](double edge) {
      return std::erfc(edge / scale / std::numbers::sqrt2) / 2;
    };
    information -= std::log2(beyond(std::abs(value) - 0.5) - beyond(std::abs(value) + 0.5));
    symbols.emplace_back(value, &tables.for_scale(static_cast<std::int32_t>(scale * 4096)));
  }
  for (const std::int32_t far : {-8192, -3, 3, 8192})
    symbols.emplace_back(far, tables.scales.data());
  RansEncoder encoder;
  for (const auto& [value, table] : symbols) encoder.put(value, *table);
  const std::string bytes = encoder.finish();
  EXPECT_NEAR(8 * static_cast<double>(bytes.size()) / information, 1, 0.005);
  RansDecoder decoder(bytes);
  for (const auto& [value, table] : symbols) ASSERT_EQ(decoder.get(*table), value);
  decoder.finish();
}

TEST(ExactProduct, CannotOverflowOnAnyTarget) {
  for (const std::size_t length : {1, 33, 60000}) {
    for (const std::int32_t value : {1, -1, 11585, kLargestFixed, -kLargestFixed}) {
      kernels::on_every_target([&] {
        std::vector<std::int16_t> row(length);
        const int exponent = kernels::normalize(std::vector(length, value), row);
        std::int32_t sum = 0;
        kernels::exact_product(row, row, std::ssize(row), {&sum, 1});
        EXPECT_NEAR(std::ldexp(sum, 2 * exponent) / value / value / static_cast<double>(length), 1,
                    0.02);
      });
    }
  }
}

TEST(IntegerLayer, FollowsTheFloatLayer) {
  const Graph graph = small_codec();
  const at::Tensor whole = noise({3, 5, 19}, 3, 20000).to(at::kInt);
  const std::span<const std::int32_t> values = elements<std::int32_t>(whole);
  const FixedMap output = IntegerLayer(graph, "h_s.0", true, Rectifier::leaky)
                              .apply({3, 5, 19, {values.begin(), values.end()}});
  const at::Tensor expected = at::leaky_relu(at::conv_transpose2d(
      whole.permute({2, 0, 1}).to(at::kFloat), graph.initializers.at("h_s.0.weight"), {}, 2, 2, 1));
  EXPECT_LT(relative_error(at::tensor(output.values).view({6, 10, 6}).permute({2, 0, 1}), expected),
            1e-3);
}

TEST(Bottleneck, FittedQuantilesLeaveNoAuxiliaryLoss) {
  const Graph graph = with_fitted_quantiles(small_codec());
  const std::vector<BottleneckChannel> channels = BottleneckChannel::all_of(graph);
  for (const int place : {0, 1, 2}) {
    const auto quantile = graph.initializers.at(kQuantiles)[4][0][place].item<double>();
    EXPECT_NEAR(channels[4].logit(quantile), (place - 1) * std::log(2e9 - 1), 1e-4);
  }
}

// The reconstruction from given latents, and the gradients of its weights.
Tensors synthesized(const Graph& graph, const Runtime& runtime, Names* steps = nullptr) {
  const Graph part = part_between(graph, {"y_hat"}, {"reconstruction"});
  Names names = codec_parameters(graph);
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("g_s."); });
  ThreadPool threads(1);
  const Executor executor(part, runtime, {.trainable = names});
  if (steps != nullptr) *steps = executor.image_steps();
  const Parameters parameters = executor.prepare(threads);
  const at::Tensor output = executor.run(parameters, {{"y_hat", noise({2, 6, 3, 5}, 4, 30)}})[0];
  Tensors results = executor.backward(
      parameters, gradients_of(output, noise(output.sizes().vec(), 5), parameters.leaves()),
      threads);
  results.push_back(output.detach());
  return results;
}

TEST(CodecTraining, FusedStepsHaveThePlainGradients) {
  Graph codec = small_codec();
  // Away from its bound, where the two forms' gradients differ on purpose.
  for (auto& [name, value] : codec.initializers)
    value = name.ends_with("gamma") ? value + 0.1 : value;
  Graph plain = codec;
  for (Node& node : plain.nodes) {
    if (node.op == "Conv" && node.attributes.empty()) node.attributes["group"] = std::int64_t{1};
  }
  Names steps;
  const Tensors expected = synthesized(plain, {}, &steps);
  EXPECT_THAT(steps, testing::Not(testing::Contains("GDN")));
  for (const at::ScalarType precision : {at::kFloat, at::kBFloat16}) {
    if (precision != at::kFloat && !kernels::this_cpu().bfloat16) continue;
    const Tensors fused = synthesized(training_form(codec),
                                      {.cpu = kernels::this_cpu(), .precision = precision}, &steps);
    EXPECT_THAT(steps, testing::Contains("GDN").Times(3));
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_LT(relative_error(fused[i], expected[i]), precision == at::kFloat ? 1e-4 : 0.05) << i;
  }
}

}  // namespace
}  // namespace bitflock
