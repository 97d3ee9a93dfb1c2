#include "bitflock/kernels/integer_conv.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/integer_conv.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#ifndef BITFLOCK_INTEGER_CONV_LAYOUT
#define BITFLOCK_INTEGER_CONV_LAYOUT
namespace bitflock::kernels {
namespace {

constexpr std::int64_t kBlock = 16;  // filters that are computed together

constexpr std::int64_t kPositions = 16;  // in a Winograd tile

// Winograd's F(2x2, 3x3) makes 4 outputs from 16 products instead of 36. With its weight transform
// doubled it needs only whole numbers, and so stays exact while four times a sum fits in 32 bits.
bool takes_winograd(const ConvShape& shape) {
  const auto suits = [](const Sweep& sweep) {
    return sweep.kernel == 3 && sweep.stride == 1 && sweep.dilation == 1;
  };
  return shape.groups == 1 && shape.channels % 16 == 0 && shape.channels >= 32 &&
         shape.channels <= 1024 && shape.filters % kBlock == 0 && suits(shape.rows) &&
         suits(shape.columns);
}

// A window is read as runs of neighbouring values: a whole row of it where nothing lies between
// its taps, else one tap. Each run is padded to whole pairs, with a zero weight.
struct Layout {
  explicit Layout(const ConvShape& shape)
      : group_channels(shape.channels / shape.groups),
        group_filters(shape.filters / shape.groups),
        taps_per_run(shape.groups == 1 && shape.columns.dilation == 1 && !takes_winograd(shape)
                         ? shape.columns.kernel
                         : 1),
        runs(takes_winograd(shape) ? kPositions : shape.taps() / taps_per_run),
        run_length(taps_per_run * group_channels),
        pairs((run_length + 1) / 2),
        group_blocks((group_filters + kBlock - 1) / kBlock),
        block_size(runs * pairs * kBlock * 2) {}

  std::int64_t group_channels;
  std::int64_t group_filters;
  std::int64_t taps_per_run;
  std::int64_t runs;
  std::int64_t run_length;
  std::int64_t pairs;
  std::int64_t group_blocks;
  std::int64_t block_size;  // [runs][pairs][kBlock][2]
};

}  // namespace
}  // namespace bitflock::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Sums = hn::CappedTag<std::int32_t, 8>;
constexpr Sums kSums;
constexpr hn::Repartition<std::int16_t, Sums> kPairs;
constexpr hn::Rebind<float, Sums> kFloats;
constexpr std::int64_t kLanes = hn::MaxLanes(kSums);
constexpr std::int64_t kVectors = kBlock / kLanes;
// Pixels that are computed together: as many as leave their sums in registers.
constexpr std::int64_t kPixels = kVectors == 2 ? 6 : 3;

// The images as 16-bit values around zero, with their padding, and where each window starts.
struct Windows {
  std::vector<std::int16_t> values;
  std::vector<std::int64_t> starts;       // [batch * output pixels]
  std::vector<std::int64_t> tap_offsets;  // [taps]
};

void lay_out(const ConvShape& shape, const std::uint8_t* codes, int zero_point, Windows& windows) {
  const Sweep& rows = shape.rows;
  const Sweep& columns = shape.columns;
  const std::int64_t row_size = columns.reach() * shape.channels;
  const std::int64_t copied =
      std::min(columns.input, columns.reach() - columns.pad) * shape.channels;
  // The spare value completes the last pair of an odd run.
  windows.values.assign(shape.batch * rows.reach() * row_size + 1, 0);
  windows.starts.clear();
  for (std::int64_t image = 0; image < shape.batch; ++image) {
    for (std::int64_t y = 0; y < std::min(rows.input, rows.reach() - rows.pad); ++y) {
      const std::uint8_t* from = codes + (image * rows.input + y) * columns.input * shape.channels;
      std::int16_t* to = windows.values.data() + (image * rows.reach() + y + rows.pad) * row_size +
                         columns.pad * shape.channels;
      for (std::int64_t i = 0; i < copied; ++i)
        to[i] = static_cast<std::int16_t>(from[i] - zero_point);
    }
    for (std::int64_t y = 0; y < rows.output; ++y) {
      for (std::int64_t x = 0; x < columns.output; ++x) {
        windows.starts.push_back((image * rows.reach() + y * rows.stride) * row_size +
                                 x * columns.stride * shape.channels);
      }
    }
  }
  windows.tap_offsets.clear();
  for (std::int64_t tap = 0; tap < shape.taps(); ++tap) {
    windows.tap_offsets.push_back(tap / columns.kernel * rows.dilation * row_size +
                                  tap % columns.kernel * columns.dilation * shape.channels);
  }
}

using Tile = std::array<std::array<std::int32_t, kBlock>, kPixels>;
using Pixels = std::array<const std::int16_t*, kPixels>;

// Where each run starts, counted from its pixel.
struct Runs {
  const std::int64_t* offsets;
  std::int64_t offset_stride;
  std::int64_t count;
  std::int64_t pairs;
};

HWY_INLINE void multiply_tile(const Pixels& pixels, Runs runs, const std::int16_t* weights,
                              Tile& tile) {
  // Some targets split a sum over two vectors; on x86 the second stays unused.
  hn::Vec<Sums> first[kPixels * kVectors];
  hn::Vec<Sums> second[kPixels * kVectors];
#pragma GCC unroll 12
  for (std::int64_t i = 0; i < kPixels * kVectors; ++i) first[i] = second[i] = hn::Zero(kSums);
  for (std::int64_t run = 0; run < runs.count; ++run) {
    const std::int64_t begin = runs.offsets[run * runs.offset_stride];
    for (std::int64_t at = begin; at < begin + 2 * runs.pairs; at += 2, weights += 2 * kBlock) {
#pragma GCC unroll 12
      for (std::int64_t i = 0; i < kPixels * kVectors; ++i) {
        std::int32_t pair = 0;
        std::memcpy(&pair, pixels[i / kVectors] + at, sizeof(pair));
        first[i] = hn::ReorderWidenMulAccumulate(
            kSums, hn::BitCast(kPairs, hn::Set(kSums, pair)),
            hn::LoadU(kPairs, weights + 2 * kLanes * (i % kVectors)), first[i], second[i]);
      }
    }
  }
#pragma GCC unroll 12
  for (std::int64_t i = 0; i < kPixels * kVectors; ++i) {
    hn::StoreU(hn::RearrangeToOddPlusEven(first[i], second[i]), kSums,
               &tile[i / kVectors][i % kVectors * kLanes]);
  }
}

HWY_NOINLINE void convolve_dense(const ConvShape& shape, const Windows& windows,
                                 const std::int16_t* weights, float* sums) {
  const Layout layout(shape);
  const Runs runs{windows.tap_offsets.data(), layout.taps_per_run, layout.runs, layout.pairs};
  const auto count = static_cast<std::int64_t>(windows.starts.size());
  for (std::int64_t block = 0; block < shape.groups * layout.group_blocks; ++block) {
    const std::int64_t group = block / layout.group_blocks;
    const std::int64_t in_group = block % layout.group_blocks * kBlock;
    const std::int64_t width = std::min(kBlock, layout.group_filters - in_group);
    const std::int16_t* values = windows.values.data() + group * layout.group_channels;
    for (std::int64_t start = 0; start < count; start += kPixels) {
      Pixels pixels{};
      for (std::int64_t p = 0; p < kPixels; ++p)
        pixels[p] = values + windows.starts[std::min(start + p, count - 1)];
      Tile tile;
      multiply_tile(pixels, runs, weights + block * layout.block_size, tile);
      for (std::int64_t p = 0; p < std::min(kPixels, count - start); ++p) {
        float* to = sums + (start + p) * shape.filters + group * layout.group_filters + in_group;
        std::int64_t k = 0;
        for (; k + kLanes <= width; k += kLanes)
          hn::StoreU(hn::ConvertTo(kFloats, hn::LoadU(kSums, &tile[p][k])), kFloats, to + k);
        for (; k < width; ++k) to[k] = static_cast<float>(tile[p][k]);
      }
    }
  }
}

// B' x B for one 4x4 window, as [kPositions][channels].
HWY_INLINE void transform_window(const std::int16_t* window, const std::int64_t* offsets,
                                 std::int64_t channels, std::int16_t* out) {
  const auto apply = [](const auto* in, std::int64_t stride, std::int64_t row) HWY_ATTR {
    if (row == 0) return in[0] - in[2 * stride];
    if (row == 1) return in[stride] + in[2 * stride];
    return row == 2 ? in[2 * stride] - in[stride] : in[stride] - in[3 * stride];
  };
  for (std::int64_t c = 0; c < channels; c += 2 * kLanes) {
    hn::Vec<decltype(kPairs)> in[kPositions];
    hn::Vec<decltype(kPairs)> half[kPositions];
    for (std::int64_t i = 0; i < kPositions; ++i)
      in[i] = hn::LoadU(kPairs, window + offsets[i] + c);
    for (std::int64_t i = 0; i < kPositions; ++i) half[i] = apply(in + i % 4, 4, i / 4);
    for (std::int64_t i = 0; i < kPositions; ++i)
      hn::StoreU(apply(half + i / 4 * 4, 1, i % 4), kPairs, out + i * channels + c);
  }
}

// A' m A / 4 for one tile, into those of its 2x2 pixels that exist.
HWY_INLINE void store_tile(const ConvShape& shape, const std::array<Tile, kPositions>& products,
                           std::int64_t pixel, std::int64_t rows, std::int64_t columns,
                           float* sums) {
  const auto apply = [](const auto* in, std::int64_t stride, std::int64_t row) HWY_ATTR {
    return row == 0 ? in[0] + in[stride] + in[2 * stride]
                    : in[stride] - in[2 * stride] - in[3 * stride];
  };
  for (std::int64_t k = 0; k < kBlock; k += kLanes) {
    hn::Vec<Sums> in[kPositions];
    hn::Vec<Sums> half[8];
    for (std::int64_t i = 0; i < kPositions; ++i) in[i] = hn::LoadU(kSums, &products[i][pixel][k]);
    for (std::int64_t i = 0; i < 8; ++i) half[i] = apply(in + i % 4, 4, i / 4);
    for (std::int64_t i = 0; i < 4; ++i) {
      if (i / 2 >= rows || i % 2 >= columns) continue;
      hn::StoreU(hn::ConvertTo(kFloats, hn::ShiftRight<2>(apply(half + i / 2 * 4, 1, i % 2))),
                 kFloats, sums + (i / 2 * shape.columns.output + i % 2) * shape.filters + k);
    }
  }
}

HWY_NOINLINE void multiply_positions(const std::int16_t* tiles, std::int64_t tile_size,
                                     std::int64_t channels, const std::int16_t* weights,
                                     std::array<Tile, kPositions>& products) {
  Pixels pixels{};
  for (std::int64_t p = 0; p < kPixels; ++p) pixels[p] = tiles + p * tile_size;
  for (std::int64_t position = 0; position < kPositions; ++position) {
    const std::int64_t offset = position * channels;
    multiply_tile(pixels, {&offset, 1, 1, channels / 2}, weights + offset * kBlock,
                  products[position]);
  }
}

// `windows` holds the 4x4 window of each 2x2 tile of the output.
void convolve_winograd(const ConvShape& shape, const Windows& windows, const std::int16_t* weights,
                       float* sums) {
  constexpr std::int64_t kAtOnce = 11 * 6;
  const std::int64_t channels = shape.channels;
  const std::int64_t tile_size =
      kPositions * channels + 32;  // a cache line more, against conflicts
  const std::int64_t across = (shape.columns.output + 1) / 2;
  const std::int64_t down = (shape.rows.output + 1) / 2;
  const auto total = static_cast<std::int64_t>(windows.starts.size());
  thread_local std::vector<std::int16_t> tiles;
  tiles.resize(std::max<std::size_t>(tiles.size(), kAtOnce * tile_size));
  std::array<Tile, kPositions> products;
  std::array<std::array<std::int64_t, 3>, kAtOnce> places{};  // first sum, rows and columns left
  for (std::int64_t first = 0; first < total; first += kAtOnce) {
    const std::int64_t count = std::min(kAtOnce, total - first);
    for (std::int64_t t = 0; t < count; ++t) {
      transform_window(&windows.values[windows.starts[first + t]], windows.tap_offsets.data(),
                       channels, &tiles[t * tile_size]);
      const std::int64_t y = (first + t) / across % down * 2;
      const std::int64_t x = (first + t) % across * 2;
      const std::int64_t pixel =
          (first + t) / (across * down) * shape.output_pixels() + y * shape.columns.output + x;
      places[t] = {pixel * shape.filters, shape.rows.output - y, shape.columns.output - x};
    }
    for (std::int64_t k = 0; k < shape.filters; k += kBlock) {
      for (std::int64_t t = 0; t < count; ++t) {
        if (t % kPixels == 0)
          multiply_positions(&tiles[t * tile_size], tile_size, channels,
                             weights + k * kPositions * channels, products);
        store_tile(shape, products, t % kPixels, places[t][1], places[t][2],
                   sums + places[t][0] + k);
      }
    }
  }
}

void convolve(const ConvShape& shape, const std::uint8_t* codes, int zero_point,
              const std::int16_t* weights, float* sums) {
  thread_local Windows windows;
  if (takes_winograd(shape)) {
    ConvShape tiled = shape;
    for (Sweep* sweep : {&tiled.rows, &tiled.columns})
      *sweep = {sweep->input, (sweep->output + 1) / 2, 4, 2, 1, sweep->pad};
    lay_out(tiled, codes, zero_point, windows);
    convolve_winograd(shape, windows, weights, sums);
    return;
  }
  lay_out(shape, codes, zero_point, windows);
  convolve_dense(shape, windows, weights, sums);
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(convolve);

namespace {

// 4 G w G' for one 3x3 filter, as [kPositions][channels].
void transform_filter(const std::int8_t* filter, std::int64_t channels, std::int16_t* out) {
  constexpr std::array<std::array<std::int16_t, 3>, 4> kTwiceG = {
      {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}}};
  std::fill_n(out, kPositions * channels, 0);
  for (std::int64_t position = 0; position < kPositions; ++position, out += channels) {
    for (std::int64_t tap = 0; tap < 9; ++tap) {
      const auto factor = static_cast<std::int16_t>(kTwiceG[position / 4][tap / 3] *
                                                    kTwiceG[position % 4][tap % 3]);
      if (factor == 0) continue;
      for (std::int64_t c = 0; c < channels; ++c)
        out[c] = static_cast<std::int16_t>(out[c] + factor * filter[tap * channels + c]);
    }
  }
}

}  // namespace

std::int64_t images_at_once(const ConvShape& shape) {
  constexpr std::int64_t kSumsInCache = std::int64_t{1} << 16U;
  constexpr std::int64_t kPixelsPerPass = 256;  // over the weights, which may not stay in the cache
  const std::int64_t pixels = std::max(kSumsInCache / shape.filters, kPixelsPerPass);
  return std::max<std::int64_t>(1, std::min(pixels / shape.output_pixels(), shape.batch));
}

PackedFilters pack_filters(const ConvShape& shape, std::span<const std::int8_t> weights) {
  PackedFilters packed;
  const Layout layout(shape);
  packed.values.resize(shape.groups * layout.group_blocks * layout.block_size);
  const std::int64_t filter_size = shape.taps() * layout.group_channels;
  std::vector<std::int16_t> filter(layout.runs * layout.run_length + 1);
  for (std::int64_t k = 0; k < shape.filters; ++k) {
    if (takes_winograd(shape)) {
      transform_filter(&weights[k * filter_size], shape.channels, filter.data());
    } else {
      std::copy_n(&weights[k * filter_size], filter_size, filter.begin());
    }
    const std::int64_t in_group = k % layout.group_filters;
    const std::int64_t block = k / layout.group_filters * layout.group_blocks + in_group / kBlock;
    std::int16_t* to = &packed.values[block * layout.block_size + in_group % kBlock * 2];
    for (std::int64_t run = 0; run < layout.runs; ++run) {
      const std::int16_t* from = &filter[run * layout.run_length];
      for (std::int64_t pair = 0; pair < layout.pairs; ++pair)
        std::memcpy(to + 2 * kBlock * pair, from + 2 * pair, 2 * sizeof(*to));
      to += 2 * kBlock * layout.pairs;
      if (layout.run_length % 2 == 1) to[1 - 2 * kBlock] = 0;
    }
  }
  return packed;
}

void integer_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                  const PackedFilters& filters, std::span<float> sums) {
  HWY_DYNAMIC_DISPATCH(convolve)(shape, codes.data(), zero_point, filters.values.data(),
                                 sums.data());
}

}  // namespace bitflock::kernels
#endif
