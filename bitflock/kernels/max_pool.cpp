#include "bitflock/kernels/max_pool.h"

#include "bitflock/kernels/gather.h"
#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/max_pool.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE void challenge(const std::uint8_t* codes, std::uint8_t tap, std::int64_t channels,
                          std::uint8_t* largest, std::uint8_t* winners) {
  const hn::CappedTag<std::uint8_t, 32> d;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  std::int64_t c = 0;
  for (; c + lanes <= channels; c += lanes) {
    const auto best = hn::LoadU(d, largest + c);
    const auto larger = hn::Max(best, hn::LoadU(d, codes + c));
    hn::StoreU(larger, d, largest + c);
    hn::StoreU(hn::IfThenElse(larger == best, hn::LoadU(d, winners + c), hn::Set(d, tap)), d,
               winners + c);
  }
  for (; c < channels; ++c) {
    if (codes[c] > largest[c]) winners[c] = tap;
    largest[c] = std::max(largest[c], codes[c]);
  }
}

void pool_image(const ConvShape& shape, const std::uint8_t* codes, std::uint8_t* largest,
                std::uint8_t* winners) {
  const std::int64_t channels = shape.channels;
  for (std::int64_t pixel = 0; pixel < shape.output_pixels(); ++pixel) {
    const std::int64_t top = shape.rows.source(pixel / shape.columns.output, 0);
    const std::int64_t left = shape.columns.source(pixel % shape.columns.output, 0);
    bool first = true;
    for (std::int64_t row = 0; row < shape.rows.kernel; ++row) {
      for (std::int64_t column = 0; column < shape.columns.kernel; ++column) {
        const std::int64_t y = top + row * shape.rows.dilation;
        const std::int64_t x = left + column * shape.columns.dilation;
        if (!shape.rows.holds(y) || !shape.columns.holds(x)) continue;
        const auto tap = static_cast<std::uint8_t>(row * shape.columns.kernel + column);
        const std::uint8_t* from = codes + (y * shape.columns.input + x) * channels;
        if (first) {
          std::copy_n(from, channels, largest);
          std::fill_n(winners, channels, tap);
        } else {
          challenge(from, tap, channels, largest, winners);
        }
        first = false;
      }
    }
    largest += channels;
    winners += channels;
  }
}

// Each input takes the gradients of the windows that it has won.
template <class D, class Real>
HWY_NOINLINE void collect(D d, const Gather::Phase& phase, std::int64_t channels,
                          const std::uint8_t* winners, const Real* incoming, Real* gradient) {
  for (const Gather::Place place : phase.places) {
    for_vectors(d, channels, [&](std::int64_t c) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (const Gather::Tap& tap : phase.taps) {
        const std::int64_t at = (place.source + tap.offset) * channels + c;
        const auto won = load(d, winners + at) == hn::Set(d, static_cast<float>(tap.index));
        sum += hn::IfThenElseZero(won, load(d, incoming + at));
      }
      store(sum, d, gradient + place.result * channels + c);
    });
  }
}

template <class Real>
void backward(const ConvShape& shape, std::span<const std::uint8_t> winners,
              std::span<const Real> output_gradient, std::span<Real> input_gradient) {
  const std::int64_t channels = shape.channels;
  const Gather gather = Gather::backward(shape);
  const std::vector<Gather::Phase> phases = gather.phases(1);
  const Buffer<std::byte> room = gather.padded_room(1, channels, 0);
  const auto spread = [&](std::int64_t image, const Real* incoming) HWY_ATTR {
    gather.pad(&winners[image * shape.output_pixels() * channels], 1, channels, room.get());
    with_vectors_for(channels, [&](auto d) HWY_ATTR {
      for (const Gather::Phase& phase : phases) {
        collect(d, phase, channels, reinterpret_cast<const std::uint8_t*>(room.get()), incoming,
                &input_gradient[image * shape.input_pixels() * channels]);
      }
    });
  };
  gather.for_each_image(output_gradient, channels, 0, spread);
}

constexpr auto& backward_float = backward<float>;
constexpr auto& backward_bfloat16 = backward<Bfloat16>;

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(pool_image);
HWY_EXPORT(backward_float);
HWY_EXPORT(backward_bfloat16);

void max_pool(const ConvShape& shape, std::span<const std::uint8_t> codes,
              std::span<std::uint8_t> largest, std::span<std::uint8_t> winners) {
  for (std::int64_t image = 0; image < shape.batch; ++image) {
    const std::int64_t from = image * shape.input_pixels() * shape.channels;
    const std::int64_t to = image * shape.output_pixels() * shape.channels;
    HWY_DYNAMIC_DISPATCH(pool_image)(shape, &codes[from], &largest[to], &winners[to]);
  }
}

void max_pool_backward(const ConvShape& shape, std::span<const std::uint8_t> winners,
                       std::span<const float> output_gradient, std::span<float> input_gradient) {
  HWY_DYNAMIC_DISPATCH(backward_float)(shape, winners, output_gradient, input_gradient);
}

void max_pool_backward(const ConvShape& shape, std::span<const std::uint8_t> winners,
                       std::span<const Bfloat16> output_gradient,
                       std::span<Bfloat16> input_gradient) {
  HWY_DYNAMIC_DISPATCH(backward_bfloat16)(shape, winners, output_gradient, input_gradient);
}

}  // namespace bitflock::kernels
#endif
