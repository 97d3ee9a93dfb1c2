#include "bitflock/kernels/nearest.h"

#include <algorithm>
#include <array>
#include <limits>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/nearest.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
constexpr std::size_t kPoints = 4;
using Floats = hn::Vec<decltype(kFloats)>;

// The least cost that each lane has seen, and where. Places are floats, which hold them exactly.
struct Least {
  Floats cost;
  Floats place;

  HWY_INLINE void offer(Floats costs, Floats places) {
    const auto better = costs < cost;
    cost = hn::IfThenElse(better, costs, cost);
    place = hn::IfThenElse(better, places, place);
  }

  [[nodiscard]] HWY_INLINE std::int32_t first() const {
    const auto least = cost == hn::MinOfLanes(kFloats, cost);
    const Floats places = hn::IfThenElse(least, place, hn::Set(kFloats, 0x1p30F));
    return static_cast<std::int32_t>(hn::GetLane(hn::MinOfLanes(kFloats, places)));
  }
};

// GCC would compile an array's implicit constructor without the options that NEON's vectors need.
template <class T>
HWY_INLINE std::array<T, kPoints> for_each_point(const T& value) {
  return {value, value, value, value};
}

// Four points by two vectors of codewords at a time, so that no cost ever leaves the registers.
HWY_INLINE std::array<Least, kPoints> search(const std::array<const float*, kPoints>& points,
                                             const float* columns, std::size_t length,
                                             std::span<const float> offsets) {
  auto least = for_each_point(
      Least{hn::Set(kFloats, std::numeric_limits<float>::infinity()), hn::Zero(kFloats)});
  const Floats stride = hn::Set(kFloats, kLanes);
  Floats places = hn::Iota(kFloats, 0);
  for (std::size_t k = 0; k < offsets.size(); k += 2 * kLanes) {
    auto left = for_each_point(hn::LoadU(kFloats, &offsets[k]));
    auto right = for_each_point(hn::LoadU(kFloats, &offsets[k + kLanes]));
    for (std::size_t j = 0; j < length; ++j) {
      const Floats first = hn::LoadU(kFloats, columns + j * offsets.size() + k);
      const Floats second = hn::LoadU(kFloats, columns + j * offsets.size() + k + kLanes);
#pragma GCC unroll 4
      for (std::size_t p = 0; p < kPoints; ++p) {
        const Floats value = hn::Set(kFloats, points[p][j]);
        left[p] = hn::MulAdd(value, first, left[p]);
        right[p] = hn::MulAdd(value, second, right[p]);
      }
    }
#pragma GCC unroll 4
    for (std::size_t p = 0; p < kPoints; ++p) {
      least[p].offer(left[p], places);
      least[p].offer(right[p], places + stride);
    }
    places = places + stride + stride;
  }
  return least;
}

void find_least_lanes(std::span<const float> points, std::span<const float> columns,
                      std::span<const float> offsets, std::span<std::int32_t> found) {
  const std::size_t length = columns.size() / offsets.size();
  for (std::size_t first = 0; first < found.size(); first += kPoints) {
    const auto row = [&](std::size_t p) { return std::min(first + p, found.size() - 1); };
    std::array<const float*, kPoints> rows{};
    for (std::size_t p = 0; p < kPoints; ++p) rows[p] = &points[row(p) * length];
    const std::array<Least, kPoints> least = search(rows, columns.data(), length, offsets);
#pragma GCC unroll 4
    for (std::size_t p = 0; p < kPoints; ++p) found[row(p)] = least[p].first();
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(find_least_lanes);

void find_least(std::span<const float> points, std::span<const float> columns,
                std::span<const float> offsets, std::span<std::int32_t> found) {
  HWY_DYNAMIC_DISPATCH(find_least_lanes)(points, columns, offsets, found);
}

void add_to_clusters(std::span<const float> points, std::span<const float> weights,
                     std::span<const std::int32_t> clusters, std::span<float> sums,
                     std::span<float> masses, std::span<float> counts) {
  const std::size_t length = points.size() / clusters.size();
  for (std::size_t i = 0; i < clusters.size(); ++i) {
    const auto cluster = static_cast<std::size_t>(clusters[i]);
    const float weight = weights[i];
    for (std::size_t j = 0; j < length; ++j)
      sums[cluster * length + j] += weight * points[i * length + j];
    masses[cluster] += weight;
    counts[cluster] += 1;
  }
}

}  // namespace bitflock::kernels
#endif
