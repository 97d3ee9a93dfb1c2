#include "bitflock/kernels/parameters.h"

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/parameters.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Calls body(tag, index) on whole vectors, then on single elements.
template <class Body>
HWY_INLINE void for_lanes(std::size_t count, Body body) {
  const hn::ScalableTag<float> whole;
  std::size_t i = 0;
  for (; i + hn::Lanes(whole) <= count; i += hn::Lanes(whole)) body(whole, i);
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

void quantize_lanes(std::span<const float> weights, float scale, CodeRange range,
                    std::span<std::int8_t> codes, std::span<float> values) {
  for_lanes(weights.size(), [=](auto d, std::size_t i) HWY_ATTR {
    const auto steps = hn::LoadU(d, &weights[i]) / hn::Set(d, scale);
    const auto rounded = hn::Round(hn::Clamp(steps, hn::Set(d, range.low), hn::Set(d, range.high)));
    const hn::Rebind<std::int8_t, decltype(d)> bytes;
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(rounded)), bytes, &codes[i]);
    hn::StoreU(rounded * hn::Set(d, scale), d, &values[i]);
  });
}

float backward_lanes(std::span<const float> weights, float scale, CodeRange range,
                     std::span<const float> gradient, std::span<float> passed) {
  const auto pass = [=](auto d, std::size_t i) HWY_ATTR {
    const auto steps = hn::LoadU(d, &weights[i]) / hn::Set(d, scale);
    const auto rounded = hn::Round(hn::Clamp(steps, hn::Set(d, range.low), hn::Set(d, range.high)));
    const auto clipped = hn::Abs(rounded - steps) > hn::Set(d, 0.5F);
    const auto incoming = hn::LoadU(d, &gradient[i]);
    hn::StoreU(hn::IfThenZeroElse(clipped, incoming), d, &passed[i]);
    return incoming * hn::IfThenElse(clipped, rounded, rounded - steps);
  };
  const hn::ScalableTag<float> whole;
  auto sums = hn::Zero(whole);
  std::size_t i = 0;
  for (; i + hn::Lanes(whole) <= weights.size(); i += hn::Lanes(whole)) sums += pass(whole, i);
  float scale_gradient = hn::GetLane(hn::SumOfLanes(whole, sums));
  for (; i < weights.size(); ++i) {
    const RoundedWeight rounded = round_weight(weights[i], scale, range);
    passed[i] = rounded.passes_gradient ? gradient[i] : 0;
    scale_gradient += gradient[i] * rounded.scale_slope;
  }
  return scale_gradient;
}

void limit_lanes(std::span<float> weights, float limit) {
  const auto limit_at = [=](auto d, std::size_t i) HWY_ATTR {
    const auto values = hn::LoadU(d, &weights[i]);
    const auto sums = values + hn::Reverse2(d, values);
    const auto excess = sums - hn::Clamp(sums, hn::Set(d, -limit), hn::Set(d, limit));
    hn::StoreU(values - excess * hn::Set(d, 0.5F), d, &weights[i]);
  };
  const hn::ScalableTag<float> whole;
  std::size_t i = 0;
  for (; i + hn::Lanes(whole) <= weights.size(); i += hn::Lanes(whole)) limit_at(whole, i);
  for (; i + 2 <= weights.size(); i += 2) limit_pair_sum(weights[i], weights[i + 1], limit);
}

void adamw_lanes(std::span<float> weights, std::span<const float> gradients, std::span<float> means,
                 std::span<float> powers, AdamWStep step) {
  const hn::ScalableTag<float> d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= weights.size(); i += hn::Lanes(d)) {
    const auto gradient = hn::LoadU(d, &gradients[i]);
    const auto mean =
        hn::Set(d, step.beta1) * hn::LoadU(d, &means[i]) + hn::Set(d, 1 - step.beta1) * gradient;
    const auto power = hn::Set(d, step.beta2) * hn::LoadU(d, &powers[i]) +
                       hn::Set(d, 1 - step.beta2) * (gradient * gradient);
    const auto spread = hn::Sqrt(power * hn::Set(d, step.correction)) + hn::Set(d, step.epsilon);
    const auto kept = hn::LoadU(d, &weights[i]) * hn::Set(d, step.keep);
    hn::StoreU(kept - hn::Set(d, step.rate) * mean / spread, d, &weights[i]);
    hn::StoreU(mean, d, &means[i]);
    hn::StoreU(power, d, &powers[i]);
  }
  for (; i < weights.size(); ++i) adamw_update(weights[i], gradients[i], means[i], powers[i], step);
}

void sgd_lanes(std::span<float> weights, std::span<const float> gradients,
               std::span<float> velocities, SgdStep step) {
  const hn::ScalableTag<float> d;
  const auto momentum = hn::Set(d, step.momentum);
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= weights.size(); i += hn::Lanes(d)) {
    const auto weight = hn::LoadU(d, &weights[i]);
    const auto pull = hn::LoadU(d, &gradients[i]) + hn::Set(d, step.decay) * weight;
    const auto velocity = momentum * hn::LoadU(d, &velocities[i]) + pull;
    hn::StoreU(weight - hn::Set(d, step.rate) * (pull + momentum * velocity), d, &weights[i]);
    hn::StoreU(velocity, d, &velocities[i]);
  }
  for (; i < weights.size(); ++i) sgd_update(weights[i], gradients[i], velocities[i], step);
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(quantize_lanes);
HWY_EXPORT(backward_lanes);
HWY_EXPORT(limit_lanes);
HWY_EXPORT(adamw_lanes);
HWY_EXPORT(sgd_lanes);

void quantize_filter(std::span<const float> weights, float scale, CodeRange range,
                     std::span<std::int8_t> codes, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(quantize_lanes)(weights, scale, range, codes, values);
}

float quantize_filter_backward(std::span<const float> weights, float scale, CodeRange range,
                               std::span<const float> gradient, std::span<float> passed) {
  return HWY_DYNAMIC_DISPATCH(backward_lanes)(weights, scale, range, gradient, passed);
}

void limit_pair_sums(std::span<float> weights, float limit) {
  HWY_DYNAMIC_DISPATCH(limit_lanes)(weights, limit);
}

void adamw(std::span<float> weights, std::span<const float> gradients, std::span<float> means,
           std::span<float> powers, AdamWStep step) {
  HWY_DYNAMIC_DISPATCH(adamw_lanes)(weights, gradients, means, powers, step);
}

void sgd(std::span<float> weights, std::span<const float> gradients, std::span<float> velocities,
         SgdStep step) {
  HWY_DYNAMIC_DISPATCH(sgd_lanes)(weights, gradients, velocities, step);
}

}  // namespace bitflock::kernels
#endif
