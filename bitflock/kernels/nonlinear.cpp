#include "bitflock/kernels/nonlinear.h"

#include <numbers>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/nonlinear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Kind = Activation::Kind;
using std::int64_t;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
static_assert(kLanes <= kBlockMargin);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

// Unlike Min and Max, this keeps a NaN on every target.
HWY_INLINE Vector clamp(Vector x, float low, float high) {
  return hn::IfThenElse(x < splat(low), splat(low),
                        hn::IfThenElse(x > splat(high), splat(high), x));
}

// The coefficients begin with that of the highest power.
template <class... Floats>
HWY_INLINE Vector polynomial(Vector x, float highest, Floats... others) {
  Vector sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(others))), ...);
  return sum;
}

// For x within 80 of zero. Adding 1.5 * 2^23 leaves a whole number in the lowest bits.
HWY_INLINE Vector exponential(Vector x) {
  const Vector shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(0x1.8p23F + 127));
  const Vector whole = shifted - splat(0x1.8p23F + 127);
  const Vector rest = hn::NegMulAdd(whole, splat(std::numbers::ln2_v<float>), x);
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Floats>(), shifted));
  return polynomial(rest, 0.008368F, 0.041917F, 0.166665F, 0.499989F, 1.0F, 1.0F) *
         hn::BitCast(kFloats, power);
}

// With wider limits, products of the results would be subnormal, and slow.
constexpr float kFar = 40;

struct Sloped {
  Vector value;
  Vector slope;
};

HWY_INLINE Sloped sigmoid(Vector x) {
  const Vector odds = exponential(hn::Neg(clamp(x, -kFar, kFar)));
  const Vector value = splat(1) / (splat(1) + odds);
  return {value, odds * value * value};
}

HWY_INLINE Sloped ramp(Vector x, float slope) {
  const Vector line = hn::MulAdd(x, splat(slope), splat(0.5F));
  return {clamp(line, 0, 1),
          hn::IfThenElseZero(hn::And(line > splat(0), line < splat(1)), splat(slope))};
}

// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun.
HWY_INLINE Sloped normal(Vector x) {
  const Vector size = hn::Min(hn::Abs(x), splat(9));
  const Vector density = exponential(size * size * splat(-0.5F)) * splat(0.39894228F);
  const Vector t = splat(1) / hn::MulAdd(size, splat(0.2316419F), splat(1));
  const Vector tail =
      density * t *
      polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.31938153F);
  return {hn::IfThenElse(x < splat(0), tail, splat(1) - tail), density};
}

// tanh(softplus(x))
HWY_INLINE Sloped mish_gate(Vector x) {
  const Vector power = exponential(clamp(x, -kFar, kFar / 2));
  const Vector part = power * (power + splat(2));
  const Vector inverse = splat(1) / (part + splat(2));
  return {part * inverse, splat(4) * power * inverse * (power + splat(1)) * inverse};
}

template <Kind Which>
HWY_INLINE Sloped gate(Vector x, Activation how) {
  if constexpr (Which == Kind::hard_swish) return ramp(x, 1.0F / 6);
  if constexpr (Which == Kind::gelu) return normal(x);
  if constexpr (Which == Kind::mish) return mish_gate(x);
  if (how.second == 0) {
    const Sloped own = sigmoid(x * splat(how.first));
    return {own.value, own.slope * splat(how.first)};
  }
  const Vector bend = hn::Min(x * x, splat(kFar * kFar)) * splat(how.second);
  const Sloped own = sigmoid(x * (bend + splat(how.first)));
  return {own.value, own.slope * hn::MulAdd(bend, splat(3), splat(how.first))};
}

template <Kind Which>
HWY_INLINE Sloped activated(Vector x, Activation how) {
  if constexpr (Which == Kind::clip) {
    return {clamp(x, how.first, how.second),
            hn::IfThenElseZero(hn::And(x > splat(how.first), x < splat(how.second)), splat(1))};
  } else if constexpr (Which == Kind::leaky_relu) {
    const Vector slope = hn::IfThenElse(x > splat(0), splat(1), splat(how.first));
    return {x * slope, slope};
  } else if constexpr (Which == Kind::hard_sigmoid) {
    return ramp(x, how.first);
  } else if constexpr (Which == Kind::sigmoid) {
    return sigmoid(x);
  } else {
    const Sloped own = gate<Which>(x, how);
    // A gate never quite closes, and its slope never quite vanishes.
    constexpr float kHuge = 1e4F;
    const Vector raised = hn::IfThenElse(x < splat(-kHuge), splat(-kHuge), x);
    return {raised * own.value, hn::MulAdd(hn::Min(raised, splat(kHuge)), own.slope, own.value)};
  }
}

template <Kind Which>
void activate_as(Activation how, std::span<float> values, float* slopes) {
  float* const data = values.data();
  const int64_t whole = std::ssize(values) / kLanes * kLanes;
  if (slopes == nullptr) {
    for (int64_t i = 0; i < whole; i += kLanes)
      store(activated<Which>(load(kFloats, data + i), how).value, kFloats, data + i);
  } else {
    for (int64_t i = 0; i < whole; i += kLanes) {
      const Sloped own = activated<Which>(load(kFloats, data + i), how);
      store(own.value, kFloats, data + i);
      store(own.slope, kFloats, slopes + i);
    }
  }
  const int64_t rest = std::ssize(values) - whole;
  if (rest == 0) return;
  float spare[2 * kLanes] = {};
  std::copy_n(data + whole, rest, spare);
  activate_as<Which>(how, std::span(spare, kLanes), spare + kLanes);
  std::copy_n(spare, rest, data + whole);
  if (slopes != nullptr) std::copy_n(spare + kLanes, rest, slopes + whole);
}

void activate_lanes(Activation how, std::span<float> values, float* slopes) {
  if (how.kind == Kind::clip) activate_as<Kind::clip>(how, values, slopes);
  if (how.kind == Kind::leaky_relu) activate_as<Kind::leaky_relu>(how, values, slopes);
  if (how.kind == Kind::hard_sigmoid) activate_as<Kind::hard_sigmoid>(how, values, slopes);
  if (how.kind == Kind::sigmoid) activate_as<Kind::sigmoid>(how, values, slopes);
  if (how.kind == Kind::swish) activate_as<Kind::swish>(how, values, slopes);
  if (how.kind == Kind::hard_swish) activate_as<Kind::hard_swish>(how, values, slopes);
  if (how.kind == Kind::gelu) activate_as<Kind::gelu>(how, values, slopes);
  if (how.kind == Kind::mish) activate_as<Kind::mish>(how, values, slopes);
}

// The sum of term(index) over a row, in every lane.
template <class Term>
HWY_INLINE Vector row_sum(int64_t length, Term term) {
  Vector sum = splat(0);
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) sum += term(i);
  if (i < length) sum += hn::IfThenElseZero(hn::FirstN(kFloats, length - i), term(i));
  return hn::SumOfLanes(kFloats, sum);
}

// Replaces a row's values by change(values, index).
template <class Change>
HWY_INLINE void change_row(float* row, int64_t length, Change change) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes)
    store(change(load(kFloats, row + i), i), kFloats, row + i);
  if (i == length) return;
  const Vector last = load(kFloats, row + i);
  store(hn::IfThenElse(hn::FirstN(kFloats, length - i), change(last, i), last), kFloats, row + i);
}

void softmax_lanes(std::span<float> values, int64_t length, float factor) {
  for (float* row = values.data(); row != values.data() + values.size(); row += length) {
    Vector peak = splat(row[0] * factor);
    for (int64_t i = 0; i < length; i += kLanes)
      peak = hn::Max(peak, hn::IfThenElse(hn::FirstN(kFloats, std::min(kLanes, length - i)),
                                          load(kFloats, row + i) * splat(factor), peak));
    peak = hn::MaxOfLanes(kFloats, peak);
    change_row(row, length, [=](Vector x, int64_t) HWY_ATTR {
      return exponential(clamp(x * splat(factor) - peak, -kFar, 0));
    });
    const Vector inverse =
        splat(1) / row_sum(length, [=](int64_t i) HWY_ATTR { return load(kFloats, row + i); });
    change_row(row, length, [=](Vector x, int64_t) HWY_ATTR { return x * inverse; });
  }
}

void softmax_backward_lanes(std::span<float> gradient, const float* probabilities, int64_t length,
                            float factor) {
  for (int64_t at = 0; at < std::ssize(gradient); at += length) {
    float* row = &gradient[at];
    const float* own = probabilities + at;
    const Vector mean = row_sum(length, [=](int64_t i) HWY_ATTR {
      return load(kFloats, row + i) * load(kFloats, own + i);
    });
    change_row(row, length, [=](Vector x, int64_t i) HWY_ATTR {
      return (x - mean) * load(kFloats, own + i) * splat(factor);
    });
  }
}

void normalize_lanes(std::span<float> values, int64_t length, float epsilon, float* factors) {
  const Vector share = splat(1 / static_cast<float>(length));
  for (float* row = values.data(); row != values.data() + values.size(); row += length) {
    const Vector mean =
        share * row_sum(length, [=](int64_t i) HWY_ATTR { return load(kFloats, row + i); });
    const Vector variance = share * row_sum(length, [=](int64_t i) HWY_ATTR {
                              const Vector centred = load(kFloats, row + i) - mean;
                              return centred * centred;
                            });
    const float factor = *factors++ = 1 / std::sqrt(hn::GetLane(variance) + epsilon);
    change_row(row, length, [=](Vector x, int64_t) HWY_ATTR { return (x - mean) * splat(factor); });
  }
}

void normalize_backward_lanes(std::span<float> gradient, const float* normalized, int64_t length,
                              const float* factors) {
  const Vector share = splat(1 / static_cast<float>(length));
  for (int64_t at = 0; at < std::ssize(gradient); at += length) {
    float* row = &gradient[at];
    const float* own = normalized + at;
    const Vector mean =
        share * row_sum(length, [=](int64_t i) HWY_ATTR { return load(kFloats, row + i); });
    const Vector along = share * row_sum(length, [=](int64_t i) HWY_ATTR {
                           return load(kFloats, row + i) * load(kFloats, own + i);
                         });
    change_row(row, length, [=, factor = *factors++](Vector x, int64_t i) HWY_ATTR {
      return hn::NegMulAdd(load(kFloats, own + i), along, x - mean) * splat(factor);
    });
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(activate_lanes);
HWY_EXPORT(softmax_lanes);
HWY_EXPORT(softmax_backward_lanes);
HWY_EXPORT(normalize_lanes);
HWY_EXPORT(normalize_backward_lanes);

void activate(Activation activation, std::span<float> values, float* slopes) {
  HWY_DYNAMIC_DISPATCH(activate_lanes)(activation, values, slopes);
}

void softmax_rows(std::span<float> values, std::int64_t length, float factor) {
  HWY_DYNAMIC_DISPATCH(softmax_lanes)(values, length, factor);
}

void softmax_rows_backward(std::span<float> gradient, const float* probabilities,
                           std::int64_t length, float factor) {
  HWY_DYNAMIC_DISPATCH(softmax_backward_lanes)(gradient, probabilities, length, factor);
}

void normalize_rows(std::span<float> values, std::int64_t length, float epsilon, float* factors) {
  HWY_DYNAMIC_DISPATCH(normalize_lanes)(values, length, epsilon, factors);
}

void normalize_rows_backward(std::span<float> gradient, const float* normalized,
                             std::int64_t length, const float* factors) {
  HWY_DYNAMIC_DISPATCH(normalize_backward_lanes)(gradient, normalized, length, factors);
}

}  // namespace bitflock::kernels
#endif
