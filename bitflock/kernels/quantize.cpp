#include "bitflock/kernels/quantize.h"

#include <numeric>
#include <vector>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/quantize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
template <class T>
using Like = hn::Rebind<T, Floats>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }

template <class Byte>
HWY_INLINE Vector load(const Byte* from) {
  return hn::ConvertTo(kFloats, hn::PromoteTo(Like<std::int32_t>(), hn::LoadU(Like<Byte>(), from)));
}

HWY_INLINE Vector load(const Bfloat16* from) {
  const auto bits =
      hn::PromoteTo(Like<std::uint32_t>(), hn::LoadU(Like<std::uint16_t>(), &from->bits));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
}

HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, kFloats, to); }

template <class Byte>
HWY_INLINE void store(Vector values, Byte* to) {
  hn::StoreU(hn::DemoteTo(Like<Byte>(), hn::NearestInt(values)), Like<Byte>(), to);
}

// Highway's own conversion truncates.
HWY_INLINE void store(Vector values, Bfloat16* to) {
  const Like<std::uint32_t> words;
  const auto bits = hn::BitCast(words, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::ShiftRight<16>(bits + hn::Set(words, 0x7fff) + odd);
  hn::StoreU(hn::DemoteTo(Like<std::uint16_t>(), hn::BitCast(Like<std::int32_t>(), rounded)),
             Like<std::uint16_t>(), &to->bits);
}

HWY_INLINE void store_encoded(Vector steps, CodeRange range, CodeOutput out, std::size_t at) {
  const auto above_low = steps > splat(range.low);
  const Vector rounded =
      hn::Round(hn::IfThenElse(above_low, hn::Min(steps, splat(range.high)), splat(range.low)));
  store(rounded + splat(range.offset), &out.codes[at]);
  if (out.traces.empty()) return;
  const Vector trace =
      hn::IfThenElse(above_low, (rounded - steps) * splat(kTraceUnits), splat(-kTraceClipped));
  store(hn::IfThenElse(steps > splat(range.high), splat(kTraceClipped), trace), &out.traces[at]);
}

HWY_INLINE void store_encoded(float steps, CodeRange range, CodeOutput out, std::size_t at) {
  const Encoded encoded = encode(steps, range);
  out.codes[at] = encoded.code;
  if (!out.traces.empty()) out.traces[at] = encoded.trace;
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
    store_encoded(load(&values[i]) / splat(scale), range, out, i);
  }
  for (; i < values.size(); ++i) store_encoded(values[i] / scale, range, out, i);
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
    store_encoded((load(&sums[i]) + load(&biases[channel])) * load(&multipliers[channel]), range,
                  out, i);
    channel = channel + kLanes == biases.size() ? 0 : channel + kLanes;
  }
  for (; i < sums.size(); ++i, ++channel) {
    store_encoded((sums[i] + biases[channel]) * multipliers[channel], range, out, i);
  }
}

void add_lanes(std::span<const std::uint8_t> left, std::span<const std::uint8_t> right,
               AddFactors factors, CodeRange range, CodeOutput out) {
  std::size_t i = 0;
  for (; i + kLanes <= left.size(); i += kLanes) {
    const Vector partial =
        hn::MulAdd(load(&right[i]), splat(factors.right), splat(factors.constant));
    store_encoded(hn::MulAdd(load(&left[i]), splat(factors.left), partial), range, out, i);
  }
  for (; i < left.size(); ++i) store_encoded(add_steps(left[i], right[i], factors), range, out, i);
}

template <class Real>
void dequantize_lanes(std::span<const std::uint8_t> codes, float zero_point, float scale,
                      std::span<Real> values) {
  std::size_t i = 0;
  for (; i + kLanes <= codes.size(); i += kLanes) {
    store((load(&codes[i]) - splat(zero_point)) * splat(scale), &values[i]);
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
    const Vector incoming = load(&gradient[i]);
    const Vector trace = load(&traces[i]);
    const auto clipped = hn::Abs(trace) == splat(kTraceClipped);
    const Vector at_end = hn::IfThenElse(trace < splat(0), splat(slopes.low), splat(slopes.high));
    const Vector slope = hn::IfThenElse(clipped, at_end, trace * splat(1 / kTraceUnits));
    scale_gradients = hn::MulAdd(incoming, slope, scale_gradients);
    const Vector kept = hn::IfThenZeroElse(clipped, incoming);
    store(kept, &passed[i]);
    if (sums.empty()) continue;
    store(load(&sums[channel]) + kept, &sums[channel]);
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

void requantize(std::span<const float> sums, std::span<const float> bias,
                std::span<const float> multiplier, CodeRange range, CodeOutput out) {
  HWY_DYNAMIC_DISPATCH(requantize_lanes)(sums, bias, multiplier, range, out);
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
