#pragma once

// The arithmetic of one element. The vector kernels use it for their last few elements, and are
// tested against it.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace bitflock::kernels {

struct Bfloat16 {
  std::uint16_t bits;
};

inline float widen(float value) { return value; }
inline float widen(Bfloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16U);
}

inline void narrow(float value, float& out) { out = value; }
/// Rounds to nearest even: truncation would bias every gradient towards zero.
inline void narrow(float value, Bfloat16& out) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  out.bits = static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

/// Where a value, counted in steps of its scale, is clipped, and what is added to get its code.
struct CodeRange {
  float low;
  float high;
  float offset;
};

/// A trace is the byte that the backward pass keeps of a quantized value: that it was clipped, or
/// else its rounding error in units of 1 / kTraceUnits steps.
inline constexpr float kTraceUnits = 250;
inline constexpr float kTraceClipped = 127;

struct Encoded {
  std::uint8_t code;
  std::int8_t trace;
};

inline Encoded encode(float steps, CodeRange range) {
  const float rounded = std::nearbyint(steps > range.low ? std::min(steps, range.high) : range.low);
  float trace = steps > range.low ? (rounded - steps) * kTraceUnits : -kTraceClipped;
  if (steps > range.high) trace = kTraceClipped;
  return {static_cast<std::uint8_t>(rounded + range.offset),
          static_cast<std::int8_t>(std::nearbyint(trace))};
}

/// How a clipped value changes with the scale, at either end of the range.
struct ClipSlopes {
  float low;
  float high;
};

inline bool was_clipped(std::int8_t trace) {
  return std::abs(static_cast<float>(trace)) == kTraceClipped;
}

/// The derivative of a quantized value by its scale (learned step size quantization).
inline float scale_slope(std::int8_t trace, ClipSlopes slopes) {
  if (was_clipped(trace)) return trace < 0 ? slopes.low : slopes.high;
  return static_cast<float>(trace) * (1 / kTraceUnits);
}

/// A sum of two quantized tensors, in steps of the result's scale, zero points included.
struct AddFactors {
  float left;
  float right;
  float constant;
};

/// Fused in this order because ONNX Runtime does so; near a tie the order decides the code.
inline float add_steps(std::uint8_t left, std::uint8_t right, AddFactors factors) {
  return std::fma(static_cast<float>(left), factors.left,
                  std::fma(static_cast<float>(right), factors.right, factors.constant));
}

struct AdamWStep {
  float rate;  // bias correction included
  float keep;  // 1 - rate * weight decay
  float beta1;
  float beta2;
  float correction;  // of the second moment
  float epsilon;
};

inline void adamw_update(float& weight, float gradient, float& mean, float& power,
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
};

inline void sgd_update(float& weight, float gradient, float& velocity, const SgdStep& step) {
  const float pull = gradient + step.decay * weight;
  velocity = step.momentum * velocity + pull;
  weight -= step.rate * (pull + step.momentum * velocity);
}

}  // namespace bitflock::kernels
