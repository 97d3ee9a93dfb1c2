#include "bitflock/kernels/statistics.h"

#include <array>
#include <limits>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/statistics.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);

// Neither kernel minds extra zeros, so the last vector is filled with them.
HWY_INLINE auto load_padded(std::span<const float> values, std::size_t at) {
  if (at + kLanes <= values.size()) return hn::LoadU(kFloats, &values[at]);
  std::array<float, kLanes> padded{};
  std::ranges::copy(values.subspan(at), padded.begin());
  return hn::LoadU(kFloats, padded.data());
}

Extent extent_lanes(std::span<const float> values) {
  auto low = hn::Zero(kFloats);
  auto high = low;
  auto poison = low;  // x - x is NaN for NaN and for infinities, and else 0
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    const auto lanes = load_padded(values, i);
    low = hn::Min(low, lanes);
    high = hn::Max(high, lanes);
    poison = hn::Or(poison, hn::Sub(lanes, lanes));
  }
  if (std::isnan(hn::GetLane(hn::SumOfLanes(kFloats, poison)))) {
    return {-std::numeric_limits<float>::infinity(), std::numeric_limits<float>::infinity()};
  }
  // Adding zero turns -0 into 0, whose order among equals would depend on the slices.
  return {hn::GetLane(hn::MinOfLanes(kFloats, low)) + 0.0F,
          hn::GetLane(hn::MaxOfLanes(kFloats, high)) + 0.0F};
}

void count_lanes(std::span<const float> values, Extent extent, std::span<std::int64_t> bins) {
  const hn::RebindToSigned<decltype(kFloats)> integers;
  const Bins scale = Bins::over(extent, bins.size());
  const auto factor = hn::Set(kFloats, scale.factor);
  const auto origin = hn::Set(kFloats, scale.origin);
  const auto last = hn::Set(kFloats, scale.last);
  constexpr std::size_t kChunk = 1024;
  std::array<std::int32_t, kChunk + kLanes> found{};
  for (std::size_t start = 0; start < values.size(); start += kChunk) {
    std::size_t count = 0;
    for (std::size_t i = start; i < std::min(start + kChunk, values.size()); i += kLanes) {
      const auto lanes = load_padded(values, i);
      const auto place = hn::Clamp(lanes * factor - origin, hn::Zero(kFloats), last);
      const auto nonzero = hn::RebindMask(integers, lanes != hn::Zero(kFloats));
      // CompressStore takes over a hundred cycles on Zen 4.
      hn::StoreU(hn::Compress(hn::ConvertTo(integers, place), nonzero), integers, &found[count]);
      count += hn::CountTrue(integers, nonzero);
    }
    for (std::size_t i = 0; i < count; ++i) ++bins[static_cast<std::size_t>(found[i])];
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(extent_lanes);
HWY_EXPORT(count_lanes);

Extent extent_with_zero(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(extent_lanes)(values);
}

void count_nonzero_into_bins(std::span<const float> values, Extent extent,
                             std::span<std::int64_t> bins) {
  if (extent.max > extent.min) HWY_DYNAMIC_DISPATCH(count_lanes)(values, extent, bins);
}

}  // namespace bitflock::kernels
#endif
