#pragma once

// The arithmetic of one element. The GPU's kernels are made of it. The vector kernels use it for
// their last few elements, and are tested against it.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define BITFLOCK_ANYWHERE __host__ __device__
#else
#define BITFLOCK_ANYWHERE
#endif

namespace bitflock::kernels {

struct Bfloat16 {
  std::uint16_t bits;
};

BITFLOCK_ANYWHERE inline float widen(float value) { return value; }
BITFLOCK_ANYWHERE inline float widen(Bfloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16U);
}

BITFLOCK_ANYWHERE inline void narrow(float value, float& out) { out = value; }
/// Rounds to nearest even: truncation would bias every gradient towards zero.
BITFLOCK_ANYWHERE inline void narrow(float value, Bfloat16& out) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  out.bits = static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

/// Where a value, counted in steps of its scale, is clipped, and what is added to get its code.
struct CodeRange {
  float low;
  float high;
  float offset;
};

BITFLOCK_ANYWHERE inline float clipped(float steps, CodeRange range) {
  return steps > range.low ? std::min(steps, range.high) : range.low;
}

/// A trace is the byte that the backward pass keeps of a quantized value: that it was clipped, or
/// else its rounding error in units of 1 / kTraceUnits steps.
inline constexpr float kTraceUnits = 250;
inline constexpr float kTraceClipped = 127;

struct Rounded {
  float code;
  std::int8_t trace;
};

BITFLOCK_ANYWHERE inline Rounded round_with_trace(float steps, CodeRange range) {
  const float rounded = std::nearbyint(clipped(steps, range));
  float trace = steps > range.low ? (rounded - steps) * kTraceUnits : -kTraceClipped;
  if (steps > range.high) trace = kTraceClipped;
  return {rounded + range.offset, static_cast<std::int8_t>(std::nearbyint(trace))};
}

struct Encoded {
  std::uint8_t code;
  std::int8_t trace;
};

inline Encoded encode(float steps, CodeRange range) {
  const Rounded rounded = round_with_trace(steps, range);
  return {static_cast<std::uint8_t>(rounded.code), rounded.trace};
}

/// How a clipped value changes with the scale, at either end of the range.
struct ClipSlopes {
  float low;
  float high;
};

/// A quantizer and the Relu or Clip in front of it, apart from the scale.
struct CodeLimits {
  CodeRange codes;
  float floor;
  float ceiling;

  [[nodiscard]] BITFLOCK_ANYWHERE CodeRange range_at(float scale) const {
    return {clipped(floor / scale, codes), clipped(ceiling / scale, codes), codes.offset};
  }

  /// A value that the activation clipped stays where it is when the scale changes.
  [[nodiscard]] BITFLOCK_ANYWHERE ClipSlopes slopes_at(float scale) const {
    const CodeRange range = range_at(scale);
    return {range.low == codes.low ? codes.low : std::nearbyint(range.low) - range.low,
            range.high == codes.high ? codes.high : std::nearbyint(range.high) - range.high};
  }
};

BITFLOCK_ANYWHERE inline bool was_clipped(std::int8_t trace) {
  return std::abs(static_cast<float>(trace)) == kTraceClipped;
}

/// The derivative of a quantized value by its scale (learned step size quantization).
BITFLOCK_ANYWHERE inline float scale_slope(std::int8_t trace, ClipSlopes slopes) {
  if (was_clipped(trace)) return trace < 0 ? slopes.low : slopes.high;
  return static_cast<float>(trace) * (1 / kTraceUnits);
}

/// A sum of two quantized tensors, in steps of the result's scale, zero points included.
struct AddFactors {
  float left;
  float right;
  float constant;
};

BITFLOCK_ANYWHERE inline AddFactors add_factors(float left, float left_zero, float right,
                                                float right_zero, float offset) {
  return {left, right, offset - std::fma(left, left_zero, right * right_zero)};
}

/// For steps that have their offset already. Two zeros add up to a rounding error, which a Relu
/// must still treat as zero.
BITFLOCK_ANYWHERE inline CodeRange add_range(CodeRange range) {
  constexpr float kRoundingError = 1e-4F;
  return {range.low + range.offset + kRoundingError, range.high + range.offset, 0};
}

/// Fused in this order because ONNX Runtime does so; near a tie the order decides the code.
BITFLOCK_ANYWHERE inline float add_steps(float left, float right, AddFactors factors) {
  return std::fma(left, factors.left, std::fma(right, factors.right, factors.constant));
}

/// A bias that was rounded to whole steps gets them back exactly. Another stays as it is.
BITFLOCK_ANYWHERE inline float bias_steps(float bias, float step) {
  const float steps = bias / step;
  const float whole = std::nearbyint(steps);
  return std::abs(steps - whole) <= std::abs(steps) * 0x1p-21F ? whole : steps;
}

struct RoundedWeight {
  float code;
  bool passes_gradient;
  float scale_slope;
};

BITFLOCK_ANYWHERE inline RoundedWeight round_weight(float weight, float scale, CodeRange range) {
  const float steps = weight / scale;
  const float code = std::nearbyint(clipped(steps, range));
  const bool outside = std::abs(code - steps) > 0.5F;
  return {code, !outside, outside ? code : code - steps};
}

BITFLOCK_ANYWHERE inline void limit_pair_sum(float& first, float& second, float limit) {
  const float excess = first + second - clipped(first + second, {-limit, limit, 0});
  first -= excess * 0.5F;
  second -= excess * 0.5F;
}

struct Extent {
  float min;
  float max;
};

/// Equal bins over an extent that is not empty.
struct Bins {
  float factor;
  float origin;
  float last;

  static Bins over(Extent extent, std::size_t count) {
    const double width = static_cast<double>(extent.max) - extent.min;
    const double per_unit = std::min(static_cast<double>(count) / width, 1e37);
    return {static_cast<float>(per_unit), static_cast<float>(extent.min * per_unit),
            static_cast<float>(count - 1)};
  }

  [[nodiscard]] BITFLOCK_ANYWHERE std::int32_t of(float value) const {
    return static_cast<std::int32_t>(clipped(value * factor - origin, {0, last, 0}));
  }
};

struct AdamWStep {
  float rate;  // bias correction included
  float keep;  // 1 - rate * weight decay
  float beta1;
  float beta2;
  float correction;  // of the second moment
  float epsilon;

  /// For weights that the optimizer sees divided by `unit`.
  [[nodiscard]] BITFLOCK_ANYWHERE AdamWStep in_units(float unit) const {
    return {rate * unit, keep, beta1, beta2, correction, epsilon / unit};
  }
};

BITFLOCK_ANYWHERE inline void adamw_update(float& weight, float gradient, float& mean, float& power,
                                           const AdamWStep& step) {
  mean = step.beta1 * mean + (1 - step.beta1) * gradient;
  power = step.beta2 * power + (1 - step.beta2) * (gradient * gradient);
  weight =
      weight * step.keep - step.rate * mean / (std::sqrt(power * step.correction) + step.epsilon);
}

struct SgdStep {
  float rate;
  float decay;
  float momentum;

  [[nodiscard]] BITFLOCK_ANYWHERE SgdStep in_units(float unit) const {
    return {rate * unit * unit, decay / unit / unit, momentum};
  }
};

BITFLOCK_ANYWHERE inline void sgd_update(float& weight, float gradient, float& velocity,
                                         const SgdStep& step) {
  const float pull = gradient + step.decay * weight;
  velocity = step.momentum * velocity + pull;
  weight -= step.rate * (pull + step.momentum * velocity);
}

}  // namespace bitflock::kernels
