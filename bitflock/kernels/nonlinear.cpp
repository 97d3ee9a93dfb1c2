#include "bitflock/kernels/nonlinear.h"

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/nonlinear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/activation-inl.h"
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

template <Kind Which>
void activate_as(Activation how, std::span<float> values, float* slopes) {
  float* const data = values.data();
  const int64_t whole = std::ssize(values) / kLanes * kLanes;
  if (slopes == nullptr) {
    for (int64_t i = 0; i < whole; i += kLanes)
      store(activated<Which>(load(kFloats, data + i), how).value, kFloats, data + i);
  } else {
    for (int64_t i = 0; i < whole; i += kLanes) {
      const Sloped<Vector> own = activated<Which>(load(kFloats, data + i), how);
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
  if (how.kind == Kind::none) return;
  with_kind(how.kind, [&](auto kind) HWY_ATTR { activate_as<kind.value>(how, values, slopes); });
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
