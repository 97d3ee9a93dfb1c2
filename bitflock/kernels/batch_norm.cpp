#include "bitflock/kernels/batch_norm.h"

#include <array>
#include <numeric>
#include <tuple>
#include <utility>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/batch_norm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/cache_control.h>

#include "bitflock/kernels/activation-inl.h"
#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int64_t;
using Wide = hn::ScalableTag<float>;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Wide()));

// Values are read in columns, which a CPU does not see coming.
constexpr int64_t kAhead = 2048;

// Values are taken in periods: the fewest whole pixels that fill whole vectors.
class Periods {
 public:
  Periods(std::size_t values, std::size_t channels)
      : values_(static_cast<int64_t>(values)),
        channels_(static_cast<int64_t>(channels)),
        length_(std::lcm(channels_, kLanes)) {}

  [[nodiscard]] double pixels() const {
    return static_cast<double>(values_) / static_cast<double>(channels_);
  }

  // `value(channel)` for each place in a period.
  template <class Value>
  [[nodiscard]] std::vector<float> repeated(Value value) const {
    std::vector<float> values(length_);
    for (int64_t c = 0; c < length_; ++c)
      values[c] = c < channels_ ? static_cast<float>(value(c)) : values[c - channels_];
    return values;
  }

  // Calls body(tag, place in the period, first index, end, step) for columns of a few periods at a
  // time.
  template <class Body>
  HWY_INLINE void for_columns(Body body) const {
    const int64_t whole = values_ / length_ * length_;
    const int64_t at_once = length_ * std::clamp<int64_t>(2048 / length_, 8, 64);
    for (int64_t first = 0; first < whole; first += at_once) {
      for (int64_t place = 0; place < length_; place += kLanes)
        body(Wide(), place, first + place, std::min(whole, first + at_once), length_);
    }
    for (int64_t at = whole; at < values_; ++at)
      body(hn::CappedTag<float, 1>(), at - whole, at, at + 1, length_);
  }

  // Two sums for each channel. `column` is as a body above, and returns those of its values.
  template <class Column>
  [[nodiscard]] HWY_INLINE std::vector<std::array<double, 2>> sums(Column column) const {
    constexpr int64_t kColumnsInFloat = 64;  // for each place, after which rounding would show
    std::vector<std::array<double, 2>> totals(channels_);
    std::vector<float> recent(2 * length_);
    const auto settle = [&] {
      for (int64_t place = 0, c = 0; place < length_; ++place, c = c + 1 == channels_ ? 0 : c + 1) {
        for (int64_t sum = 0; sum < 2; ++sum)
          totals[c][sum] += std::exchange(recent[sum * length_ + place], 0.0F);
      }
    };
    int64_t columns = 0;
    for_columns([&](auto d, int64_t place, int64_t first, int64_t end, int64_t step) HWY_ATTR {
      auto one = hn::Zero(d);
      auto other = one;
      column(d, place, first, end, step, one, other);
      store(load(d, &recent[place]) + one, d, &recent[place]);
      store(load(d, &recent[length_ + place]) + other, d, &recent[length_ + place]);
      if (place == 0 && ++columns % kColumnsInFloat == 0) settle();
    });
    settle();
    return totals;
  }

 private:
  int64_t values_;
  int64_t channels_;
  int64_t length_;
};

double inverse_deviation(const Normalization& how, int64_t c) {
  return 1 / std::sqrt(static_cast<double>(how.variance[c]) + how.epsilon);
}

// (x - mean) * factor + offset, for each place in a period.
struct Line {
  Line(const Periods& periods, const Normalization& how)
      : mean(periods.repeated([&](int64_t c) { return how.mean[c]; })),
        factor(
            periods.repeated([&](int64_t c) { return how.gain[c] * inverse_deviation(how, c); })),
        offset(periods.repeated([&](int64_t c) { return how.offset[c]; })) {}

  std::vector<float> mean;
  std::vector<float> factor;
  std::vector<float> offset;
};

template <class Real>
void measure(const Periods& periods, const Real* input, Normalization& how) {
  // Around a pixel in the middle, so that a large mean does not swallow the variance.
  const Real* middle = input + static_cast<std::size_t>(periods.pixels() / 2) * how.gain.size();
  const std::vector<float> shift = periods.repeated([&](int64_t c) { return widen(middle[c]); });
  const auto sums = periods.sums([&](auto d, int64_t place, int64_t at, int64_t end, int64_t step,
                                     auto& sum, auto& squares) HWY_ATTR {
    const auto around = load(d, &shift[place]);
    for (; at < end; at += step) {
      hwy::Prefetch(input + at + kAhead);
      const auto value = load(d, input + at) - around;
      sum += value;
      squares = hn::MulAdd(value, value, squares);
    }
  });
  how.mean.resize(sums.size());
  how.variance.resize(sums.size());
  for (std::size_t c = 0; c < sums.size(); ++c) {
    const double mean = sums[c][0] / periods.pixels();
    how.mean[c] = static_cast<float>(shift[c] + mean);
    how.variance[c] =
        static_cast<float>(std::max(sums[c][1] / periods.pixels() - mean * mean, 0.0));
  }
}

template <Activation::Kind Which, class Real>
void apply(const Periods& periods, const Real* from, const Normalization& how, Real* to) {
  const Line line(periods, how);
  periods.for_columns([&line, activation = how.activation, from, to](
                          auto d, int64_t place, int64_t at, int64_t end, int64_t step) HWY_ATTR {
    const auto mean = load(d, &line.mean[place]);
    const auto factor = load(d, &line.factor[place]);
    const auto offset = load(d, &line.offset[place]);
    for (; at < end; at += step) {
      hwy::Prefetch(from + at + kAhead);
      hwy::Prefetch(to + at + kAhead);
      const auto value = hn::MulAdd(load(d, from + at) - mean, factor, offset);
      store(activated<Which>(value, activation).value, d, to + at);
    }
  });
}

template <class Real>
void forward(std::span<const Real> input, Normalization& how, std::span<Real> output) {
  const Periods periods(input.size(), how.gain.size());
  measure(periods, input.data(), how);
  with_kind(how.activation.kind, [&](auto kind) HWY_ATTR {
    apply<kind.value>(periods, input.data(), how, output.data());
  });
}

// Writes the gradient in front of the activation. Returns its sums, and those of its products with
// x - mean.
template <Activation::Kind Which, class Real>
std::vector<std::array<double, 2>> pass_activation(const Periods& periods, const Line& line,
                                                   Activation activation, const Real* from,
                                                   const Real* incoming, Real* to) {
  return periods.sums([=, &line](auto d, int64_t place, int64_t at, int64_t end, int64_t step,
                                 auto& sum, auto& products) HWY_ATTR {
    const auto mean = load(d, &line.mean[place]);
    const auto factor = load(d, &line.factor[place]);
    const auto offset = load(d, &line.offset[place]);
    for (; at < end; at += step) {
      hwy::Prefetch(from + at + kAhead);
      hwy::Prefetch(incoming + at + kAhead);
      hwy::Prefetch(to + at + kAhead);
      const auto centred = load(d, from + at) - mean;
      const auto passed = load(d, incoming + at) *
                          activated<Which>(hn::MulAdd(centred, factor, offset), activation).slope;
      store(passed, d, to + at);
      sum += passed;
      products = hn::MulAdd(passed, centred, products);
    }
  });
}

template <class Real>
void backward(std::span<const Real> input, const Normalization& how,
              std::span<const Real> output_gradient, std::span<Real> gradient,
              std::span<float> gain_gradient, std::span<float> offset_gradient) {
  const Periods periods(input.size(), how.gain.size());
  const Line line(periods, how);
  std::vector<std::array<double, 2>> sums;
  with_kind(how.activation.kind, [&](auto kind) HWY_ATTR {
    sums = pass_activation<kind.value>(periods, line, how.activation, input.data(),
                                       output_gradient.data(), gradient.data());
  });
  for (int64_t c = 0; c < std::ssize(sums); ++c) {
    offset_gradient[c] = static_cast<float>(sums[c][0]);
    gain_gradient[c] = static_cast<float>(sums[c][1] * inverse_deviation(how, c));
  }
  const std::vector<float> through_mean =
      periods.repeated([&](int64_t c) { return sums[c][0] / periods.pixels(); });
  const std::vector<float> through_variance = periods.repeated(
      [&](int64_t c) { return gain_gradient[c] * inverse_deviation(how, c) / periods.pixels(); });
  periods.for_columns([&, from = input.data(), to = gradient.data()](
                          auto d, int64_t place, int64_t at, int64_t end, int64_t step) HWY_ATTR {
    const auto mean = load(d, &line.mean[place]);
    const auto factor = load(d, &line.factor[place]);
    const auto shared = load(d, &through_mean[place]);
    const auto spread = load(d, &through_variance[place]);
    for (; at < end; at += step) {
      hwy::Prefetch(from + at + kAhead);
      hwy::Prefetch(to + at + kAhead);
      store(hn::NegMulAdd(load(d, from + at) - mean, spread, load(d, to + at) - shared) * factor, d,
            to + at);
    }
  });
}

auto kernel_list() {
  return std::tuple(&forward<float>, &forward<Bfloat16>, &backward<float>, &backward<Bfloat16>);
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(kernel_list);

template <class Real>
void batch_norm(std::span<const Real> input, Normalization& how, std::span<Real> output) {
  std::get<decltype(&batch_norm<Real>)>(HWY_DYNAMIC_DISPATCH(kernel_list)())(input, how, output);
}

template <class Real>
void batch_norm_backward(std::span<const Real> input, const Normalization& how,
                         std::span<const Real> output_gradient, std::span<Real> gradient,
                         std::span<float> gain_gradient, std::span<float> offset_gradient) {
  std::get<decltype(&batch_norm_backward<Real>)>(HWY_DYNAMIC_DISPATCH(kernel_list)())(
      input, how, output_gradient, gradient, gain_gradient, offset_gradient);
}

using Floats = std::span<const float>;
using Halves = std::span<const Bfloat16>;
template void batch_norm(Floats, Normalization&, std::span<float>);
template void batch_norm(Halves, Normalization&, std::span<Bfloat16>);
template void batch_norm_backward(Floats, const Normalization&, Floats, std::span<float>,
                                  std::span<float>, std::span<float>);
template void batch_norm_backward(Halves, const Normalization&, Halves, std::span<Bfloat16>,
                                  std::span<float>, std::span<float>);

}  // namespace bitflock::kernels
#endif
