#include "bitflock/kernels/resample.h"

#include <algorithm>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/resample.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

constexpr std::int32_t kHalf = 1 << (kResampleBits - 1);

// A vector holds one pixel, and spare lanes that the next pixel overwrites.
void across(const Resampling& how, int64_t channels, int64_t width,
            std::span<const std::uint8_t> rows, std::span<std::uint8_t> resized) {
  constexpr int64_t kLanes = 4;
  const hn::FixedTag<std::int32_t, kLanes> d;
  const hn::Rebind<std::uint8_t, decltype(d)> bytes;
  const int64_t pixels = std::ssize(how.firsts);
  const int64_t most = how.most;
  const int64_t first = how.firsts.front();
  const int64_t used = (how.firsts.back() + how.counts.back() - first) * channels;
  std::vector<std::int32_t> source(used + most * channels + kLanes);
  std::vector<std::uint8_t> result(pixels * channels + kLanes);
  for (int64_t row = 0; row * width * channels < std::ssize(rows); ++row) {
    std::copy_n(&rows[(row * width + first) * channels], used, source.data());
    const std::int32_t* start = source.data();
    const int64_t* firsts = how.firsts.data();
    const std::int32_t* weights = how.weights.data();
    std::uint8_t* to = result.data();
    for (int64_t x = 0; x < pixels; ++x, weights += most, to += channels) {
      const std::int32_t* from = start + (firsts[x] - first) * channels;
      auto sum = hn::Set(d, kHalf);
      for (int64_t i = 0; i < most; ++i)
        sum += hn::LoadU(d, from + i * channels) * hn::Set(d, weights[i]);
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kResampleBits>(sum)), bytes, to);
    }
    std::copy_n(result.data(), pixels * channels, &resized[row * pixels * channels]);
  }
}

// Plain loops, which the compiler turns into each target's vectors.
void down(const Resampling& how, int64_t row_size, std::span<const std::uint8_t> rows,
          std::span<std::uint8_t> resized) {
  std::vector<std::int32_t> storage(row_size);
  std::int32_t* HWY_RESTRICT sums = storage.data();
  for (int64_t y = 0; y < std::ssize(how.firsts); ++y) {
    for (int64_t x = 0; x < row_size; ++x) sums[x] = kHalf;
    for (int64_t i = 0; i < how.counts[y]; ++i) {
      const std::uint8_t* from = &rows[(how.firsts[y] - how.firsts.front() + i) * row_size];
      const std::int32_t weight = how.weights[y * how.most + i];
      for (int64_t x = 0; x < row_size; ++x) sums[x] += from[x] * weight;
    }
    std::uint8_t* to = &resized[y * row_size];
    for (int64_t x = 0; x < row_size; ++x)
      to[x] = static_cast<std::uint8_t>(std::min(sums[x] >> kResampleBits, 255));
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(across);
HWY_EXPORT(down);

void resample_across(const Resampling& how, std::int64_t channels, std::int64_t width,
                     std::span<const std::uint8_t> rows, std::span<std::uint8_t> resized) {
  HWY_DYNAMIC_DISPATCH(across)(how, channels, width, rows, resized);
}

void resample_down(const Resampling& how, std::int64_t row_size, std::span<const std::uint8_t> rows,
                   std::span<std::uint8_t> resized) {
  HWY_DYNAMIC_DISPATCH(down)(how, row_size, rows, resized);
}

}  // namespace bitflock::kernels
#endif
