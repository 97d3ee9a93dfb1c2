#include "bitflock/kernels/max_pool.h"

#include <algorithm>
#include <vector>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/max_pool.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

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

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(pool_image);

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
  const auto index_of = [&](std::int64_t y, std::int64_t x) {
    return (y * shape.columns.input + x) * shape.channels;
  };
  std::vector<std::int64_t> tap_offsets(shape.taps());
  for (std::int64_t tap = 0; tap < shape.taps(); ++tap) {
    tap_offsets[tap] = index_of(tap / shape.columns.kernel * shape.rows.dilation,
                                tap % shape.columns.kernel * shape.columns.dilation);
  }
  const std::int64_t image_size = shape.input_pixels() * shape.channels;
  std::size_t at = 0;
  for (std::int64_t image = 0; image < shape.batch; ++image) {
    const std::span<float> gradient = input_gradient.subspan(image * image_size, image_size);
    std::ranges::fill(gradient, 0.0F);
    for (std::int64_t pixel = 0; pixel < shape.output_pixels(); ++pixel) {
      const std::int64_t window = index_of(shape.rows.source(pixel / shape.columns.output, 0),
                                           shape.columns.source(pixel % shape.columns.output, 0));
      for (std::int64_t c = 0; c < shape.channels; ++c, ++at) {
        gradient[window + tap_offsets[winners[at]] + c] += output_gradient[at];
      }
    }
  }
}

}  // namespace bitflock::kernels
#endif
