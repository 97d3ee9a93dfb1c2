#include "bitflock/kernels/depthwise.h"

#include <tuple>

#include "bitflock/kernels/gather.h"
#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/depthwise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int64_t;
using Places = std::span<const Gather::Place>;

constexpr int64_t kPixels = 4;  // at once, which share each load of weights

// Calls finish(sum, channel, index of the result) for all vectors of one image's phase.
template <class D, class Stored, class Finish>
HWY_NOINLINE void sum_taps(D d, const Gather::Phase& phase, const Stored* padded, int64_t channels,
                           const float* taps, Finish finish) {
  const int64_t count = std::ssize(phase.places);
  for (int64_t first = 0; first < count; first += kPixels) {
    Gather::Place places[kPixels];
    for (int64_t p = 0; p < kPixels; ++p) places[p] = phase.places[std::min(first + p, count - 1)];
    for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
      hn::Vec<D> sums[kPixels];
      for (hn::Vec<D>& sum : sums) sum = hn::Zero(d);
      for (const Gather::Tap& tap : phase.taps) {
        const auto weights = load(d, taps + tap.index * channels + c);
        const Stored* from = padded + tap.offset * channels + c;
        for (int64_t p = 0; p < kPixels; ++p)
          sums[p] = hn::MulAdd(load(d, from + places[p].source * channels), weights, sums[p]);
      }
#pragma GCC unroll 4
      for (int64_t p = 0; p < kPixels; ++p) finish(sums[p], c, places[p].result * channels + c);
    });
  }
}

// `finish_for(tag, index of an image's first result)` gives the `finish` of `sum_taps`.
template <class Stored, class FinishFor>
void gather_images(const ConvShape& shape, const Gather& gather, std::span<const Stored> source,
                   int fill, std::span<const float> taps, FinishFor finish_for) {
  const int64_t channels = shape.channels;
  const std::vector<Gather::Phase> phases = gather.phases(1);
  gather.for_each_image(source, channels, fill, [&](int64_t image, const Stored* padded) HWY_ATTR {
    with_vectors_for(channels, [&](auto d) HWY_ATTR {
      const auto finish = finish_for(d, image * gather.result_pixels() * channels);
      for (const Gather::Phase& phase : phases)
        sum_taps(d, phase, padded, channels, taps.data(), finish);
    });
  });
}

void convolve_codes(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                    std::span<const float> taps, const Requantization& how, CodeOutput out) {
  std::vector<float> zero_sums(shape.channels);
  for (int64_t tap = 0; tap < shape.taps(); ++tap) {
    for (int64_t c = 0; c < shape.channels; ++c)
      zero_sums[c] += taps[tap * shape.channels + c] * static_cast<float>(zero_point);
  }
  const auto finish_for = [&](auto d, int64_t start) HWY_ATTR {
    return [=, zeros = zero_sums.data()](auto sum, int64_t c, int64_t at) HWY_ATTR {
      const auto steps =
          (sum - load(d, zeros + c) + load(d, &how.bias[c])) * load(d, &how.multiplier[c]);
      store_encoded(steps, d, how.range, out, start + at);
    };
  };
  gather_images(shape, Gather::forward(shape), codes, zero_point, taps, finish_for);
}

template <class Real>
void convolve(const ConvShape& shape, std::span<const Real> input, std::span<const float> taps,
              const Activation& how, std::span<Real> output) {
  const auto finish_for = [&](auto d, int64_t start) HWY_ATTR {
    return [=](auto sum, int64_t c, int64_t at) HWY_ATTR {
      const auto floor = hn::Set(d, how.floor);
      const auto ceiling = hn::Set(d, how.ceiling);
      const auto value = sum + load(d, &how.bias[c]);
      // Unlike Min and Max, this keeps a NaN on every target.
      store(hn::IfThenElse(value < floor, floor, hn::IfThenElse(value > ceiling, ceiling, value)),
            d, &output[start + at]);
    };
  };
  gather_images(shape, Gather::forward(shape), input, 0, taps, finish_for);
}

template <class Real>
void input_gradient(const ConvShape& shape, std::span<const Real> output_gradient,
                    std::span<const float> taps, std::span<Real> gradient) {
  const auto finish_for = [&](auto d, int64_t start) HWY_ATTR {
    return [=](auto sum, int64_t, int64_t at) HWY_ATTR { store(sum, d, &gradient[start + at]); };
  };
  gather_images(shape, Gather::backward(shape), output_gradient, 0, taps, finish_for);
}

// For one vector of channels, adds to the sums of three taps at a time, which share the gradient.
template <class D, class Stored, class Real>
HWY_NOINLINE void correlate(D d, std::span<const Gather::Tap> taps, Places places, int64_t channels,
                            const Stored* padded, float zero_point, const Real* gradient,
                            float* totals) {
  constexpr int64_t kTaps = 3;
  for (int64_t first = 0; first < std::ssize(taps); first += kTaps) {
    const int64_t count = std::min(kTaps, std::ssize(taps) - first);
    const Stored* from[kTaps];
    hn::Vec<D> sums[kTaps];
    for (int64_t t = 0; t < kTaps; ++t) {
      from[t] = padded + taps[first + std::min(t, count - 1)].offset * channels;
      sums[t] = hn::Zero(d);
    }
    auto plain_sum = hn::Zero(d);
    for (const Gather::Place place : places) {
      const auto factor = load(d, gradient + place.result * channels);
      plain_sum += factor;
      for (int64_t t = 0; t < kTaps; ++t)
        sums[t] = hn::MulAdd(load(d, from[t] + place.source * channels), factor, sums[t]);
    }
    for (int64_t t = 0; t < kTaps; ++t) {
      if (t >= count) break;
      float* total = totals + (first + t) * hn::Lanes(d);
      store(load(d, total) + hn::NegMulAdd(plain_sum, hn::Set(d, zero_point), sums[t]), d, total);
    }
  }
}

template <class Stored, class Real>
void weight_gradient(const ConvShape& shape, const ScaledInput<Stored>& input,
                     std::span<const Real> output_gradient, std::span<float> gradient) {
  constexpr int64_t kPlacesAtOnce = 64;
  const int64_t channels = shape.channels;
  const Gather gather = Gather::forward(shape);
  const Gather::Phase phase = std::move(gather.phases(1).front());
  const int64_t count = std::ssize(phase.places);
  with_vectors_for(channels, [&](auto d) HWY_ATTR {
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    // As [vectors][taps][lanes], since vectors may overlap.
    std::vector<float> totals(divide_up(channels, lanes) * shape.taps() * lanes);
    const auto totals_of = [&](int64_t c) {
      return &totals[divide_up(c, lanes) * shape.taps() * lanes];
    };
    const auto add_image = [&](int64_t image, const Stored* padded) HWY_ATTR {
      for (int64_t first = 0; first < count; first += kPlacesAtOnce) {
        const Places places(&phase.places[first], std::min(kPlacesAtOnce, count - first));
        for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
          correlate(d, phase.taps, places, channels, padded + c,
                    static_cast<float>(input.zero_point),
                    &output_gradient[image * count * channels + c], totals_of(c));
        });
      }
    };
    gather.for_each_image(input.values, channels, input.zero_point, add_image);
    for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
      for (int64_t i = 0; i < shape.taps() * lanes; ++i)
        gradient[(c + i % lanes) * shape.taps() + i / lanes] = totals_of(c)[i] * input.scale;
    });
  });
}

// Highway dispatches no templates, so it dispatches this list of them.
auto kernel_list() {
  return std::tuple(&convolve_codes, &convolve<float>, &convolve<Bfloat16>, &input_gradient<float>,
                    &input_gradient<Bfloat16>, &weight_gradient<std::uint8_t, float>,
                    &weight_gradient<std::uint8_t, Bfloat16>, &weight_gradient<Bfloat16, Bfloat16>,
                    &weight_gradient<float, float>);
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(kernel_list);

namespace {

// Calls this CPU's kernel with the signature of the public function.
template <class... Parameters, class... Arguments>
void dispatch(void (* /*like*/)(Parameters...), const Arguments&... arguments) {
  std::get<void (*)(Parameters...)>(HWY_DYNAMIC_DISPATCH(kernel_list)())(arguments...);
}

}  // namespace

void depthwise_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                    std::span<const float> taps, const Requantization& how, CodeOutput out) {
  std::get<0>(HWY_DYNAMIC_DISPATCH(kernel_list)())(shape, codes, zero_point, taps, how, out);
}

template <class Real>
void depthwise_conv(const ConvShape& shape, std::span<const Real> input,
                    std::span<const float> taps, const Activation& how, std::span<Real> output) {
  dispatch(depthwise_conv<Real>, shape, input, taps, how, output);
}

template <class Real>
void depthwise_input_gradient(const ConvShape& shape, std::span<const Real> output_gradient,
                              std::span<const float> taps, std::span<Real> gradient) {
  dispatch(depthwise_input_gradient<Real>, shape, output_gradient, taps, gradient);
}

template <class Stored, class Real>
void depthwise_weight_gradient(const ConvShape& shape, const ScaledInput<Stored>& input,
                               std::span<const Real> output_gradient, std::span<float> gradient) {
  dispatch(depthwise_weight_gradient<Stored, Real>, shape, input, output_gradient, gradient);
}

using Floats = std::span<const float>;
using Halves = std::span<const Bfloat16>;
template void depthwise_conv(const ConvShape&, Floats, Floats, const Activation&, std::span<float>);
template void depthwise_conv(const ConvShape&, Halves, Floats, const Activation&,
                             std::span<Bfloat16>);
template void depthwise_input_gradient(const ConvShape&, Floats, Floats, std::span<float>);
template void depthwise_input_gradient(const ConvShape&, Halves, Floats, std::span<Bfloat16>);
template void depthwise_weight_gradient(const ConvShape&, const ScaledInput<std::uint8_t>&, Floats,
                                        std::span<float>);
template void depthwise_weight_gradient(const ConvShape&, const ScaledInput<std::uint8_t>&, Halves,
                                        std::span<float>);
template void depthwise_weight_gradient(const ConvShape&, const ScaledInput<float>&, Floats,
                                        std::span<float>);
template void depthwise_weight_gradient(const ConvShape&, const ScaledInput<Bfloat16>&, Halves,
                                        std::span<float>);

}  // namespace bitflock::kernels
#endif
