#include "bitflock/quant/corrections.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/linalg_inv.h>
#include <ATen/ops/zeros.h>

#include <c10/util/accumulate.h>
#include "bitflock/exec/patches.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/quant/saturation.h"

namespace bitflock {
namespace {

// The work grows with the cube of a filter's length, and long filters average their errors anyway.
constexpr std::int64_t kLongestFilter = 800;
constexpr double kDamping = 0.01;

// The products are of whole numbers, so their sums are exact however the samples are sliced.
at::Tensor input_covariance(const Node& layer, const Graph& twin, const at::Tensor& input_step,
                            at::IntArrayRef weights, ActivationCache& cache, Fleet& fleet) {
  const Node* quantizer = Links(twin).producer(layer.inputs[0]);
  const bool is_rounded = quantizer != nullptr && quantizer->op == kQuantizer;
  const QuantizerSpec spec =
      is_rounded ? QuantizerSpec::of(*quantizer) : QuantizerSpec{-32767, 32767};
  const std::string source = Links(cache.graph()).producer(layer.outputs[0])->inputs[0];
  // A short filter, such as a depthwise one, needs few.
  const std::int64_t length = c10::multiply_integers(weights.slice(1));
  const std::int64_t patches = std::clamp<std::int64_t>(
      std::max<std::int64_t>(768, 24 * length) / cache.batches().samples.size(), 8, 256);
  const auto products = [&](const ActivationCache::Front* front) {
    const at::Tensor values = patches_of(layer, front->rounded.at(source), weights, patches);
    const at::Tensor codes =
        quantize_to_codes(values, to_device(input_step, values.device()), spec);
    constexpr std::int64_t kGroupsAtOnce = 16;  // those of a depthwise layer are large in doubles
    Tensors parts;
    for (const at::Tensor& some : codes.split(kGroupsAtOnce)) {
      // A last column of ones gives the inputs' sums, and their count.
      const at::Tensor rows =
          at::constant_pad_nd(some.to(at::kDouble).sub_(spec.zero_point), {0, 1}, 1);
      parts.push_back(rows.mT().bmm(rows).to(at::kLong).flatten());
    }
    return at::cat(parts);
  };
  at::Tensor total = at::zeros({}, at::kLong);
  for (auto fronts = cache.fronts().pointers(); !fronts.done();)
    total = total + fleet.sum(fronts.next(), products).cpu();
  const std::int64_t groups = layer.integer("group", 1);
  const at::Tensor moments =
      total.to(at::kDouble).reshape({groups, std::llround(std::sqrt(total.numel() / groups)), -1});
  // Too few would be fitted at the cost of all others.
  if (moments[0][-1][-1].item<std::int64_t>() < 2 * moments.size(1)) return {};
  const at::Tensor sums = moments.slice(1, 0, -1).slice(2, -1);
  // A shift of the mean is the bias's to correct.
  return moments.slice(1, 0, -1).slice(2, 0, -1) - sums.bmm(sums.mT()) / moments[0][-1][-1];
}

// `steps` is [groups, filters, filter's length], and becomes whole.
void round_in_turn(const at::Tensor& steps, const at::Tensor& covariance, std::int64_t high,
                   bool limits_pairs) {
  const at::Tensor variances = covariance.diagonal(0, 1, 2);
  variances.add_(variances.mean(1, true) * kDamping + 1);
  const at::Tensor inverse = at::linalg_inv(covariance);
  const at::Tensor spread = at::linalg_cholesky((inverse + inverse.mT()) / 2, true);
  // A block's errors reach the weights behind it in one product, which is far quicker.
  constexpr std::int64_t kBlock = 32;
  for (std::int64_t begin = 0; begin < steps.size(2); begin += kBlock) {
    const std::int64_t end = std::min(begin + kBlock, steps.size(2));
    Tensors errors;
    for (std::int64_t i = begin; i < end; ++i) {
      const at::Tensor column = steps.narrow(2, i, 1);
      at::Tensor codes = column.round().clamp(-high, high);
      if (limits_pairs && i % 2 == 1) {
        const at::Tensor partner = steps.narrow(2, i - 1, 1);
        codes = codes.clamp(-kMostPairSum - partner, kMostPairSum - partner);
      }
      const at::Tensor row = spread.narrow(1, i, 1);
      errors.push_back((codes - column) / row.narrow(2, i, 1));
      steps.slice(2, i + 1, end).addcmul_(errors.back(), row.slice(2, i + 1, end));
      column.copy_(codes);
    }
    steps.slice(2, end).add_(at::cat(errors, 2).bmm(spread.slice(1, begin, end).slice(2, end)));
  }
}

}  // namespace

at::Tensor gptq_weights(const Node& layer, const Graph& twin, const at::Tensor& input_step,
                        ActivationCache& cache, const QuantOptions& options, Fleet& fleet) {
  const Links links(twin);
  const Node& quantizer = *links.producer(layer.inputs[1]);
  const at::Tensor weights = twin.constant(quantizer, 0);
  const std::int64_t axis = output_axis(layer, weights);
  if (layer.op == "ConvTranspose" || weights.dim() % 2 != 0 || layer.integer("transA", 0) != 0 ||
      weights.numel() / weights.size(axis) > kLongestFilter ||
      links.sole_reader(layer.inputs[1]) == nullptr ||
      links.sole_reader(quantizer.inputs[0]) == nullptr) {
    return {};
  }
  const at::Tensor covariance =
      input_covariance(layer, twin, input_step, weights.sizes(), cache, fleet);
  if (!covariance.defined()) return {};
  const at::Tensor scale = along_axis(twin.constant(quantizer, 1), weights, axis);
  const at::Tensor filters =
      (weights.to(at::kDouble) / scale).movedim(axis, 0).movedim(1, -1).contiguous();
  round_in_turn(filters.view({layer.integer("group", 1), -1, filters[0].numel()}), covariance,
                QuantizerSpec::of(quantizer).high,
                options.avoid_saturation && quantizer.integer(kAsFloat, 0) == 0 &&
                    can_saturate(layer, weights, options.target));
  return (filters.movedim(-1, 1).movedim(0, axis).to(at::kFloat) * scale).contiguous();
}

}  // namespace bitflock
