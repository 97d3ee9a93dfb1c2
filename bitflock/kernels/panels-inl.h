// The float matrix product inside both backward passes. Highway includes this once for each target.

#if defined(BITFLOCK_KERNELS_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFLOCK_KERNELS_PANELS_INL_H
#undef BITFLOCK_KERNELS_PANELS_INL_H
#else
#define BITFLOCK_KERNELS_PANELS_INL_H
#endif

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

#include <cstdint>
#include <new>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, 8>;
using Vector = hn::Vec<Floats>;
using std::int64_t;
inline constexpr Floats kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int64_t kBlock = 16;  // the columns of a panel: one cache line
inline constexpr int64_t kVectors = kBlock / kLanes;
inline constexpr int64_t kRows = kVectors == 2 ? 6 : 3;  // of a product, kept in registers

using Scratch = hwy::AlignedFreeUniquePtr<float[]>;

inline Scratch scratch(int64_t floats) {
  Scratch storage = hwy::AllocateAligned<float>(floats);
  if (!storage) throw std::bad_alloc();
  return storage;
}

/// A stride of an odd count of cache lines, so that rows do not compete for the same cache sets.
constexpr int64_t spread(int64_t floats) { return (hwy::DivCeil(floats, kBlock) | 1) * kBlock; }

/// An even share of `total` rows that is at most about `limit`, in whole register tiles.
constexpr int64_t rows_at_once(int64_t total, int64_t limit) {
  return hwy::DivCeil(hwy::DivCeil(total, hwy::DivCeil(total, limit)), kRows) * kRows;
}

HWY_INLINE Vector load_codes(const std::uint8_t* codes, float zero_point) {
  const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), codes);
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes)) -
         hn::Set(kFloats, zero_point);
}

enum class Left : std::uint8_t { plain, transposed };
enum class Product : std::uint8_t { replace, add };

/// product[rows][kBlock] = left[rows][depth] panel[depth][kBlock]. `stride` parts the rows of
/// `left` as it is stored.
template <Left Order, Product Mode, int64_t Rows = kRows>
HWY_NOINLINE void multiply(const float* left, int64_t stride, int64_t rows, int64_t depth,
                           const float* panel, float* product) {
  const int64_t row_stride = Order == Left::plain ? stride : 1;
  const int64_t depth_stride = Order == Left::plain ? 1 : stride;
  for (; rows >= Rows; rows -= Rows, left += Rows * row_stride, product += Rows * kBlock) {
    Vector sums[Rows * kVectors];
    for (int64_t i = 0; i < Rows * kVectors; ++i) {
      sums[i] = Mode == Product::add ? hn::Load(kFloats, product + i * kLanes) : hn::Zero(kFloats);
    }
    const float* column = left;
    for (const float* row = panel; row < panel + depth * kBlock;
         row += kBlock, column += depth_stride) {
      for (int64_t i = 0; i < Rows * kVectors; ++i) {
        sums[i] = hn::MulAdd(hn::Set(kFloats, column[i / kVectors * row_stride]),
                             hn::Load(kFloats, row + i % kVectors * kLanes), sums[i]);
      }
    }
    for (int64_t i = 0; i < Rows * kVectors; ++i) hn::Store(sums[i], kFloats, product + i * kLanes);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) multiply<Order, Mode, Rows - 1>(left, stride, rows, depth, panel, product);
  }
}

}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
