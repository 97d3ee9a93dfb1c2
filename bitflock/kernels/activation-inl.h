// Activation functions and their slopes, on vectors of any width. Highway includes this once for
// each target.

#if defined(BITFLOCK_KERNELS_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFLOCK_KERNELS_ACTIVATION_INL_H
#undef BITFLOCK_KERNELS_ACTIVATION_INL_H
#else
#define BITFLOCK_KERNELS_ACTIVATION_INL_H
#endif

#include <hwy/highway.h>

#include <numbers>
#include <type_traits>

#include "bitflock/kernels/nonlinear.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Vector>
HWY_INLINE Vector like(Vector /*model*/, float value) {
  return hn::Set(hn::DFromV<Vector>(), value);
}

// Unlike Min and Max, this keeps a NaN on every target.
template <class Vector>
HWY_INLINE Vector clamp(Vector x, float low, float high) {
  return hn::IfThenElse(x < like(x, low), like(x, low),
                        hn::IfThenElse(x > like(x, high), like(x, high), x));
}

// The coefficients begin with that of the highest power.
template <class Vector, class... Floats>
HWY_INLINE Vector polynomial(Vector x, float highest, Floats... others) {
  Vector sum = like(x, highest);
  ((sum = hn::MulAdd(sum, x, like(x, others))), ...);
  return sum;
}

// For x within 80 of zero. Adding 1.5 * 2^23 leaves a whole number in the lowest bits.
template <class Vector>
HWY_INLINE Vector exponential(Vector x) {
  const Vector shifted =
      hn::MulAdd(x, like(x, std::numbers::log2e_v<float>), like(x, 0x1.8p23F + 127));
  const Vector whole = shifted - like(x, 0x1.8p23F + 127);
  const Vector rest = hn::NegMulAdd(whole, like(x, std::numbers::ln2_v<float>), x);
  const auto power =
      hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<hn::DFromV<Vector>>(), shifted));
  return polynomial(rest, 0.008368F, 0.041917F, 0.166665F, 0.499989F, 1.0F, 1.0F) *
         hn::BitCast(hn::DFromV<Vector>(), power);
}

// With wider limits, products of the results would be subnormal, and slow.
inline constexpr float kFar = 40;

template <class Vector>
struct Sloped {
  Vector value;
  Vector slope;
};

template <class Vector>
HWY_INLINE Sloped<Vector> sigmoid(Vector x) {
  const Vector odds = exponential(hn::Neg(clamp(x, -kFar, kFar)));
  const Vector value = like(x, 1) / (like(x, 1) + odds);
  return {value, odds * value * value};
}

template <class Vector>
HWY_INLINE Sloped<Vector> ramp(Vector x, float slope) {
  const Vector line = hn::MulAdd(x, like(x, slope), like(x, 0.5F));
  return {clamp(line, 0, 1),
          hn::IfThenElseZero(hn::And(line > like(x, 0), line < like(x, 1)), like(x, slope))};
}

// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun.
template <class Vector>
HWY_INLINE Sloped<Vector> normal(Vector x) {
  const Vector size = hn::Min(hn::Abs(x), like(x, 9));
  const Vector density = exponential(size * size * like(x, -0.5F)) * like(x, 0.39894228F);
  const Vector t = like(x, 1) / hn::MulAdd(size, like(x, 0.2316419F), like(x, 1));
  const Vector tail =
      density * t *
      polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.31938153F);
  return {hn::IfThenElse(x < like(x, 0), tail, like(x, 1) - tail), density};
}

// tanh(softplus(x))
template <class Vector>
HWY_INLINE Sloped<Vector> mish_gate(Vector x) {
  const Vector power = exponential(clamp(x, -kFar, kFar / 2));
  const Vector part = power * (power + like(x, 2));
  const Vector inverse = like(x, 1) / (part + like(x, 2));
  return {part * inverse, like(x, 4) * power * inverse * (power + like(x, 1)) * inverse};
}

template <Activation::Kind Which, class Vector>
HWY_INLINE Sloped<Vector> gate(Vector x, Activation how) {
  if constexpr (Which == Activation::Kind::hard_swish) return ramp(x, 1.0F / 6);
  if constexpr (Which == Activation::Kind::gelu) return normal(x);
  if constexpr (Which == Activation::Kind::mish) return mish_gate(x);
  if (how.second == 0) {
    const Sloped<Vector> own = sigmoid(x * like(x, how.first));
    return {own.value, own.slope * like(x, how.first)};
  }
  const Vector bend = hn::Min(x * x, like(x, kFar * kFar)) * like(x, how.second);
  const Sloped<Vector> own = sigmoid(x * (bend + like(x, how.first)));
  return {own.value, own.slope * hn::MulAdd(bend, like(x, 3), like(x, how.first))};
}

template <Activation::Kind Which, class Vector>
HWY_INLINE Sloped<Vector> activated(Vector x, Activation how) {
  if constexpr (Which == Activation::Kind::none) {
    return {x, like(x, 1)};
  } else if constexpr (Which == Activation::Kind::clip) {
    return {
        clamp(x, how.first, how.second),
        hn::IfThenElseZero(hn::And(x > like(x, how.first), x < like(x, how.second)), like(x, 1))};
  } else if constexpr (Which == Activation::Kind::leaky_relu) {
    const Vector slope = hn::IfThenElse(x > like(x, 0), like(x, 1), like(x, how.first));
    return {x * slope, slope};
  } else if constexpr (Which == Activation::Kind::hard_sigmoid) {
    return ramp(x, how.first);
  } else if constexpr (Which == Activation::Kind::sigmoid) {
    return sigmoid(x);
  } else {
    const Sloped<Vector> own = gate<Which>(x, how);
    // A gate never quite closes, and its slope never quite vanishes.
    constexpr float kHuge = 1e4F;
    const Vector raised = hn::IfThenElse(x < like(x, -kHuge), like(x, -kHuge), x);
    return {raised * own.value, hn::MulAdd(hn::Min(raised, like(x, kHuge)), own.slope, own.value)};
  }
}

/// Calls body(kind), with the kind as a constant.
template <class Body>
HWY_INLINE void with_kind(Activation::Kind kind, Body body) {
  using enum Activation::Kind;
  [&]<Activation::Kind... Known>() {
    ((kind == Known ? body(std::integral_constant<Activation::Kind, Known>()) : void()), ...);
  }.template
  operator()<none, clip, leaky_relu, hard_sigmoid, sigmoid, swish, hard_swish, gelu, mish>();
}

}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
