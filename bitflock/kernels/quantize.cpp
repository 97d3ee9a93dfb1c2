#include "bitflock/kernels/quantize.h"

#include <numeric>
#include <vector>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/quantize.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

HWY_INLINE void store_one(float steps, CodeRange range, CodeOutput out, std::size_t at) {
  const Encoded encoded = encode(steps, range);
  out.codes[at] = encoded.code;
  if (!out.traces.empty()) out.traces[at] = encoded.trace;
}

// For values that came from that type, and need no rounding.
HWY_INLINE void store_exact(Vector values, float* to) { store(values, kFloats, to); }
HWY_INLINE void store_exact(Vector values, Bfloat16* to) {
  const hn::Rebind<std::uint16_t, Floats> halves;
  const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), values);
  hn::StoreU(hn::TruncateTo(halves, hn::ShiftRight<16>(bits)), halves, &to->bits);
}

// Per-channel values, repeated until they fill whole vectors whatever the channel count.
std::vector<float> repeated(std::span<const float> channels) {
  std::vector<float> values(std::lcm(channels.size(), kLanes));
  for (auto at = values.begin(); at != values.end();) at = std::ranges::copy(channels, at).out;
  return values;
}

void quantize_lanes(std::span<const float> values, float scale, CodeRange range, CodeOutput out) {
  std::size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    hwy::Prefetch(out.codes.data() + i + kValuesAhead);
    if (!out.traces.empty()) hwy::Prefetch(out.traces.data() + i + kValuesAhead);
    store_encoded(load(kFloats, &values[i]) / splat(scale), kFloats, range, out, i);
  }
  for (; i < values.size(); ++i) store_one(values[i] / scale, range, out, i);
}

void requantize_lanes(std::span<const float> sums, std::span<const float> bias,
                      std::span<const float> multiplier, CodeRange range, CodeOutput out) {
  const std::vector<float> bias_storage = repeated(bias);
  const std::vector<float> multiplier_storage = repeated(multiplier);
  const std::span<const float> biases = bias_storage;
  const std::span<const float> multipliers = multiplier_storage;
  std::size_t i = 0;
  std::size_t channel = 0;
  for (; i + kLanes <= sums.size(); i += kLanes) {
    store_encoded((load(kFloats, &sums[i]) + load(kFloats, &biases[channel])) *
                      load(kFloats, &multipliers[channel]),
                  kFloats, range, out, i);
    channel = channel + kLanes == biases.size() ? 0 : channel + kLanes;
  }
  for (; i < sums.size(); ++i, ++channel) {
    store_one((sums[i] + biases[channel]) * multipliers[channel], range, out, i);
  }
}

void add_lanes(std::span<const std::uint8_t> left, std::span<const std::uint8_t> right,
               AddFactors factors, CodeRange range, CodeOutput out) {
  std::size_t i = 0;
  for (; i + kLanes <= left.size(); i += kLanes) {
    const Vector partial =
        hn::MulAdd(load(kFloats, &right[i]), splat(factors.right), splat(factors.constant));
    store_encoded(hn::MulAdd(load(kFloats, &left[i]), splat(factors.left), partial), kFloats, range,
                  out, i);
  }
  for (; i < left.size(); ++i) store_one(add_steps(left[i], right[i], factors), range, out, i);
}

template <class Real>
void dequantize_lanes(std::span<const std::uint8_t> codes, float zero_point, float scale,
                      std::span<Real> values) {
  std::size_t i = 0;
  for (; i + kLanes <= codes.size(); i += kLanes) {
    store((load(kFloats, &codes[i]) - splat(zero_point)) * splat(scale), kFloats, &values[i]);
  }
  for (; i < codes.size(); ++i) {
    narrow((static_cast<float>(codes[i]) - zero_point) * scale, values[i]);
  }
}

template <class Real>
float backward_lanes(std::span<const Real> gradient, std::span<const std::int8_t> traces,
                     ClipSlopes slopes, std::span<Real> passed, std::span<float> channel_sums) {
  std::vector<float> storage(channel_sums.empty() ? 0 : std::lcm(channel_sums.size(), kLanes));
  const std::span<float> sums = storage;
  Vector scale_gradients = hn::Zero(kFloats);
  std::size_t i = 0;
  std::size_t channel = 0;
  for (; i + kLanes <= gradient.size(); i += kLanes) {
    const Vector incoming = load(kFloats, &gradient[i]);
    hwy::Prefetch(traces.data() + i + kValuesAhead);
    const Vector trace = load(kFloats, &traces[i]);
    const auto clipped = hn::Abs(trace) == splat(kTraceClipped);
    const Vector at_end = hn::IfThenElse(trace < splat(0), splat(slopes.low), splat(slopes.high));
    const Vector slope = hn::IfThenElse(clipped, at_end, trace * splat(1 / kTraceUnits));
    scale_gradients = hn::MulAdd(incoming, slope, scale_gradients);
    const Vector kept = hn::IfThenZeroElse(clipped, incoming);
    store_exact(kept, &passed[i]);
    if (sums.empty()) continue;
    store(load(kFloats, &sums[channel]) + kept, kFloats, &sums[channel]);
    channel = channel + kLanes == sums.size() ? 0 : channel + kLanes;
  }
  float scale_gradient = hn::GetLane(hn::SumOfLanes(kFloats, scale_gradients));
  for (; i < gradient.size(); ++i, ++channel) {
    scale_gradient += widen(gradient[i]) * scale_slope(traces[i], slopes);
    const float kept = was_clipped(traces[i]) ? 0 : widen(gradient[i]);
    narrow(kept, passed[i]);
    if (!sums.empty()) sums[channel] += kept;
  }
  for (std::size_t at = 0; at < sums.size(); ++at)
    channel_sums[at % channel_sums.size()] += sums[at];
  return scale_gradient;
}

constexpr auto& dequantize_float = dequantize_lanes<float>;
constexpr auto& dequantize_bfloat16 = dequantize_lanes<Bfloat16>;
constexpr auto& backward_float = backward_lanes<float>;
constexpr auto& backward_bfloat16 = backward_lanes<Bfloat16>;

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(quantize_lanes);
HWY_EXPORT(requantize_lanes);
HWY_EXPORT(add_lanes);
HWY_EXPORT(dequantize_float);
HWY_EXPORT(dequantize_bfloat16);
HWY_EXPORT(backward_float);
HWY_EXPORT(backward_bfloat16);

void quantize(std::span<const float> values, float scale, CodeRange range, CodeOutput out) {
  HWY_DYNAMIC_DISPATCH(quantize_lanes)(values, scale, range, out);
}

void requantize(std::span<const float> sums, const Requantization& how, CodeOutput out) {
  HWY_DYNAMIC_DISPATCH(requantize_lanes)(sums, how.bias, how.multiplier, how.range, out);
}

void add_codes(std::span<const std::uint8_t> left, std::span<const std::uint8_t> right,
               AddFactors factors, CodeRange range, CodeOutput out) {
  HWY_DYNAMIC_DISPATCH(add_lanes)(left, right, factors, range, out);
}

void dequantize(std::span<const std::uint8_t> codes, float zero_point, float scale,
                std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(dequantize_float)(codes, zero_point, scale, values);
}

void dequantize(std::span<const std::uint8_t> codes, float zero_point, float scale,
                std::span<Bfloat16> values) {
  HWY_DYNAMIC_DISPATCH(dequantize_bfloat16)(codes, zero_point, scale, values);
}

float quantize_backward(std::span<const float> gradient, std::span<const std::int8_t> traces,
                        ClipSlopes slopes, std::span<float> passed, std::span<float> channel_sums) {
  return HWY_DYNAMIC_DISPATCH(backward_float)(gradient, traces, slopes, passed, channel_sums);
}

float quantize_backward(std::span<const Bfloat16> gradient, std::span<const std::int8_t> traces,
                        ClipSlopes slopes, std::span<Bfloat16> passed,
                        std::span<float> channel_sums) {
  return HWY_DYNAMIC_DISPATCH(backward_bfloat16)(gradient, traces, slopes, passed, channel_sums);
}

}  // namespace bitflock::kernels
#endif
