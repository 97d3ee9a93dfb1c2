#include "bitflock/kernels/winograd_conv.h"

#include <algorithm>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/winograd_conv.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// A matrix for each position. An odd count of cache lines keeps them out of each other's sets.
struct Matrices {
  Matrices(int64_t rows, int64_t width)
      : columns(width),
        step((rows * width / 16 | 1) * 16),
        values(allocate<float>(kPositions * step)) {}

  [[nodiscard]] float* at(int64_t position) const { return &values[position * step]; }
  [[nodiscard]] HWY_INLINE auto writer(int64_t row, int64_t column) const {
    return [to = at(0) + row * columns + column, apart = step](int64_t y, int64_t x, Vector value)
               HWY_ATTR { hn::Store(value, kFloats, to + (y * kSide + x) * apart); };
  }

  int64_t columns;
  int64_t step;
  Buffer<float> values;
};

WinogradFilters transform_filters(const ConvShape& shape, std::span<const float> weights) {
  const int64_t channels = shape.channels;
  const Matrices transformed(shape.filters, channels);
  for (int64_t k = 0; k < shape.filters; ++k) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const auto load = [&](int64_t y, int64_t x) HWY_ATTR {
        return hn::LoadU(kFloats, &weights[(k * 9 + y * 3 + x) * channels + c]);
      };
      transform<3, kSide, apply_g<Vector>>(load, transformed.writer(k, c));
    }
  }
  WinogradFilters filters;
  for (int64_t p = 0; p < kPositions; ++p)
    filters.push_back(pack_matrix({transformed.at(p), channels, shape.filters, 1, channels}));
  return filters;
}

HWY_NOINLINE void transform_patch(const float* input, const Patch patch, const Matrices& to,
                                  int64_t tile) {
  for (int64_t c = 0; c < to.columns; c += kLanes) {
    const auto load = [&](int64_t y, int64_t x) HWY_ATTR {
      return patch.holds(y, x) ? hn::LoadU(kFloats, input + patch.at(y, x) + c) : hn::Zero(kFloats);
    };
    transform<kSide, kSide, apply_b_transposed<Vector>>(load, to.writer(tile, c));
  }
}

HWY_NOINLINE void transform_results(const Matrices& from, int64_t tile, const Patch patch,
                                    float* results) {
  const int64_t step = from.step;
  for (int64_t k = 0; k < from.columns; k += kLanes) {
    const float* own = from.at(0) + tile * from.columns + k;
    transform<kSide, 4, apply_a_transposed<Vector>>(
        [&](int64_t y, int64_t x)
            HWY_ATTR { return hn::Load(kFloats, own + (y * kSide + x) * step); },
        [&](int64_t y, int64_t x, Vector value) HWY_ATTR {
          if (patch.holds(y, x)) hn::StoreU(value, kFloats, results + patch.at(y, x) + k);
        });
  }
}

// A band is a row of tiles. It takes several at once, whose results adjoin.
void convolve_bands(const ConvShape& shape, const Rows& input, const WinogradFilters& filters,
                    const Sink& sink) {
  const Sweep& rows = shape.rows;
  const Sweep& columns = shape.columns;
  const int64_t across = divide_up(columns.output, 4);
  const int64_t down = divide_up(rows.output, 4);
  const int64_t bands = shape.batch * down;
  // Few tiles stay in the cache, but large filters do not, and then serve more at each reading.
  const int64_t wanted = shape.channels * shape.filters <= 64 * 64 ? 32 : 72;
  const int64_t at_once = even_part(bands, wanted / across);
  const Matrices tiles(at_once * across, shape.channels);
  const Matrices products(at_once * across, shape.filters);
  const Buffer<float> results = allocate<float>(at_once * 4 * columns.output * shape.filters);
  const auto first_pixel = [&](int64_t band) {
    return (band / down * rows.output + band % down * 4) * columns.output;
  };
  for (int64_t first = 0; first < bands; first += at_once) {
    const int64_t end = std::min(bands, first + at_once);
    const int64_t count = (end - first) * across;
    for (int64_t tile = 0; tile < count; ++tile) {
      const int64_t band = first + tile / across;
      transform_patch(
          static_cast<const float*>(input.data),
          patch_at(band / down, band % down * 4 - rows.pad, tile % across * 4 - columns.pad,
                   rows.input, columns.input, input.step),
          tiles, tile);
    }
    for (int64_t p = 0; p < kPositions; ++p)
      matrix_product({tiles.at(p), count, shape.channels, shape.channels}, filters[p],
                     products.at(p));
    for (int64_t tile = 0; tile < count; ++tile) {
      const int64_t band = first + tile / across;
      Patch patch = patch_at(band / down, band % down * 4, tile % across * 4, rows.output,
                             columns.output, shape.filters);
      patch.origin -= first_pixel(first) * shape.filters;
      transform_results(products, tile, patch, results.get());
    }
    sink(first_pixel(first),
         std::span(results.get(), (first_pixel(end) - first_pixel(first)) * shape.filters));
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(transform_filters);
HWY_EXPORT(convolve_bands);

WinogradFilters winograd_filters(const ConvShape& shape, std::span<const float> weights) {
  return HWY_DYNAMIC_DISPATCH(transform_filters)(shape, weights);
}

void winograd_conv(const ConvShape& shape, const Rows& input, const WinogradFilters& filters,
                   const Sink& sink) {
  HWY_DYNAMIC_DISPATCH(convolve_bands)(shape, input, filters, sink);
}

}  // namespace bitflock::kernels
#endif
