#include "bitflock/quant/scales.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "bitflock/exec/layers.h"
#include "bitflock/quant/saturation.h"

namespace bitflock {
namespace {

// The product of two scales, which is a bias's step, is then still a normal float.
constexpr double kSmallestScale = 0x1p-50;

// What the widest scale is multiplied by, to see whether clipping pays.
std::vector<double> shrinkings(bool power_of_two, int count) {
  if (power_of_two) return {1, 0.5, 0.25, 0.125, 0.0625};
  std::vector<double> factors;
  for (int i = 0; i < count; ++i)
    factors.push_back(std::pow(1.0 / 16, static_cast<double>(i) / count));
  return factors;
}

Extent chosen_range(const Histogram& histogram, const ScaleGroup& group,
                    const QuantOptions& options) {
  // The largest scores are the ones that count, however rare they are.
  if (histogram.counts.empty() || group.ends_model || group.bits > 8) return histogram.extent;
  if (options.calibrator == "percentile") return percentile_range(histogram, options.percentile);
  if (options.calibrator == "entropy") return entropy_range(histogram, 1 << group.bits);
  return options.target.activations == Target::Codes::shifted
             ? mse_range(histogram, 1 << group.bits)
             : histogram.extent;
}

Scale symmetric_scale(const Histogram& histogram, Extent range, const ScaleGroup& group,
                      const QuantOptions& options) {
  const bool is_signed =
      options.target.activations != Target::Codes::signed_if_need_be || histogram.extent.min < 0;
  const std::int64_t levels = std::int64_t{1} << group.bits;
  const QuantizerSpec spec =
      is_signed ? QuantizerSpec{-levels / 2, levels / 2 - 1} : QuantizerSpec{0, levels - 1};
  const double reach = range.max > range.min ? std::max(-range.min, range.max) : 1;
  // A range that ends on a power of two loses its last step, and does not double.
  const double widest =
      std::max(kSmallestScale,
               options.target.power_of_two
                   ? std::exp2(std::ceil(std::log2(reach / static_cast<double>(spec.high + 1))))
                   : reach / static_cast<double>(spec.high));
  std::vector<double> steps = {widest};
  if (options.calibrator == "mse" && !group.ends_model && group.bits <= 8 &&
      !histogram.counts.empty()) {
    steps = shrinkings(options.target.power_of_two, 256);
    for (double& step : steps) step *= widest;
  }
  return {at::scalar_tensor(mse_step(histogram, spec.low, spec.high, steps)), spec};
}

// For each row, the best of the scales up to `widest`.
at::Tensor least_error_scales(const at::Tensor& rows, const at::Tensor& widest, std::int64_t high,
                              bool power_of_two) {
  at::Tensor best = widest;
  at::Tensor least;
  for (const double factor : shrinkings(power_of_two, 48)) {
    const at::Tensor scale = widest * factor;
    const at::Tensor steps = rows / scale.unsqueeze(1);
    const at::Tensor error =
        steps.round().clamp_(-high, high).sub_(steps).square_().sum(1) * (factor * factor);
    if (least.defined() && (error > 4 * least).all().item<bool>()) break;
    best = least.defined() ? at::where(error < least, scale, best) : scale;
    least = least.defined() ? least.minimum(error) : error;
  }
  return best;
}

}  // namespace

at::Tensor power_of_two_above(const at::Tensor& values) {
  return values.to(at::kDouble).log2().ceil().exp2().to(at::kFloat);
}

Scale activation_scale(const Histogram& histogram, const ScaleGroup& group,
                       const QuantOptions& options) {
  if (group.fixed) return {at::scalar_tensor(group.fixed->step), group.fixed->spec};
  const Extent range = chosen_range(histogram, group, options);
  if (options.target.activations != Target::Codes::shifted ||
      (options.target.slow_symmetric_16_bits && group.bits > 8))
    return symmetric_scale(histogram, range, group, options);
  const std::int64_t high = (std::int64_t{1} << group.bits) - 1;
  // A tensor that was always zero gets the range 0 to 1.
  const double width = range.max > range.min ? static_cast<double>(range.max) - range.min : 1;
  const double step = std::max(width / static_cast<double>(high), kSmallestScale);
  return {at::scalar_tensor(step), {0, high, std::llround(-range.min / step)}};
}

Scale weight_scale(const Node& layer, const at::Tensor& weights, int bits, const at::Tensor& least,
                   const QuantOptions& options) {
  const Target& target = options.target;
  const std::int64_t axis = output_axis(layer, weights);
  const bool saturates =
      options.avoid_saturation && bits == 8 && can_saturate(layer, weights, target);
  const bool halved = saturates && !knows_pairs(layer, weights, target);
  const std::int64_t high = (std::int64_t{1} << (bits - (halved ? 2 : 1))) - 1;
  const bool by_filter = options.per_channel && has_own_filters(layer) && weights.size(axis) > 1 &&
                         !(target.transposed_per_tensor && layer.op == "ConvTranspose");
  const at::Tensor rows =
      by_filter ? weights.movedim(axis, 0).flatten(1) : weights.reshape({1, -1});
  const at::Tensor largest = rows.abs().amax(1);
  if (!largest.isfinite().all().item<bool>())
    throw InputError("the weights of '{}' are infinite or NaN", layer.label());
  // A dead filter's scale stays within sight of its layer's, which keeps its sums in range.
  const auto floor = largest.max().item<float>() * 0x1p-16F;
  at::Tensor scale = (largest.clamp_min(floor) / high).clamp_min(kSmallestScale);
  if (target.power_of_two) scale = power_of_two_above(scale);
  if (bits < 8 || target.power_of_two)
    scale = least_error_scales(rows, scale, high, target.power_of_two);
  const auto raise_to = [&](const at::Tensor& bound) {
    scale = scale.maximum(by_filter ? bound : bound.max());
  };
  if (saturates && !halved) raise_to(smallest_safe_scales(weights, axis));
  raise_to(least);
  if (target.power_of_two) scale = power_of_two_above(scale);
  return {by_filter ? scale : scale.reshape({}), {-high, high, 0, axis}};
}

at::Tensor constrained(const at::Tensor& weights) {
  constexpr double kHarmless = 15;
  const at::Tensor magnitudes = weights.abs();
  const double usual = 16 * magnitudes.median().item<double>();
  if (usual == 0 || magnitudes.max().item<double>() <= std::max(kHarmless, usual)) return weights;
  const double limit = 120.0 / 128 * std::exp2(std::ceil(std::log2(usual)));
  return weights.clamp(-limit, limit);
}

}  // namespace bitflock
