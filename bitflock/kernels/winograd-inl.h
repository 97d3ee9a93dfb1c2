// The transforms of Winograd's F(4x4, 3x3), by which a tile is y = A' [(G w G') * (B' x B)] A.
// Highway includes this once for each target.

#if defined(BITFLOCK_KERNELS_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFLOCK_KERNELS_WINOGRAD_INL_H
#undef BITFLOCK_KERNELS_WINOGRAD_INL_H
#else
#define BITFLOCK_KERNELS_WINOGRAD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

inline constexpr int64_t kSide = 6;
inline constexpr int64_t kPositions = kSide * kSide;

template <class Vector>
HWY_INLINE Vector times(float factor, Vector x) {
  return hn::Set(hn::DFromV<Vector>(), factor) * x;
}
template <class Vector>
HWY_INLINE Vector times(float factor, Vector x, Vector plus) {
  return hn::MulAdd(hn::Set(hn::DFromV<Vector>(), factor), x, plus);
}

template <class Vector>
HWY_INLINE void apply_a(const Vector* in, Vector* out) {
  const Vector even = in[0] + in[2];
  const Vector odd = in[1] + in[3];
  const Vector far_even = times(4, in[2], in[0]);
  const Vector far_odd = times(4, in[3], in[1]);
  out[0] = in[0];
  out[1] = even + odd;
  out[2] = even - odd;
  out[3] = times(2, far_odd, far_even);
  out[4] = times(-2, far_odd, far_even);
  out[5] = in[3];
}

template <class Vector>
HWY_INLINE void apply_a_transposed(const Vector* in, Vector* out) {
  const Vector sum = in[1] + in[2];
  const Vector difference = in[1] - in[2];
  const Vector far_sum = in[3] + in[4];
  const Vector far_difference = in[3] - in[4];
  out[0] = in[0] + sum + far_sum;
  out[1] = times(2, far_difference, difference);
  out[2] = times(4, far_sum, sum);
  out[3] = times(8, far_difference, difference + in[5]);
}

template <class Vector>
HWY_INLINE void apply_b_transposed(const Vector* in, Vector* out) {
  const Vector even = times(-4, in[2], in[4]);
  const Vector odd = times(-4, in[1], in[3]);
  const Vector far_even = in[4] - in[2];
  const Vector far_odd = in[3] - in[1];
  out[0] = times(4, in[0] - in[2], far_even);
  out[1] = even + odd;
  out[2] = even - odd;
  out[3] = times(2, far_odd, far_even);
  out[4] = times(-2, far_odd, far_even);
  out[5] = times(-4, far_odd, in[5] - in[3]);
}

template <class Vector>
HWY_INLINE void apply_b(const Vector* in, Vector* out) {
  const Vector sum = in[1] + in[2];
  const Vector difference = in[1] - in[2];
  const Vector far_sum = in[3] + in[4];
  const Vector far_difference = in[3] - in[4];
  out[0] = times(4, in[0]);
  out[1] = times(4, in[5] - difference, times(-2, far_difference));
  out[2] = times(-5, in[0], times(-4, sum) - far_sum);
  out[3] = times(-5, in[5], times(2, far_difference, difference));
  out[4] = in[0] + sum + far_sum;
  out[5] = in[5];
}

template <class Vector>
HWY_INLINE void apply_g(const Vector* in, Vector* out) {
  const Vector even = times(-1.0F / 6, in[0] + in[2]);
  const Vector far_even = times(1.0F / 24, times(4, in[2], in[0]));
  out[0] = times(0.25F, in[0]);
  out[1] = times(-1.0F / 6, in[1], even);
  out[2] = times(1.0F / 6, in[1], even);
  out[3] = times(1.0F / 12, in[1], far_even);
  out[4] = times(-1.0F / 12, in[1], far_even);
  out[5] = in[2];
}

template <class Vector>
HWY_INLINE void apply_g_transposed(const Vector* in, Vector* out) {
  const Vector sum = times(-1.0F / 6, in[1] + in[2]);
  const Vector far_sum = in[3] + in[4];
  out[0] = times(0.25F, in[0], times(1.0F / 24, far_sum, sum));
  out[1] = times(1.0F / 6, in[2] - in[1], times(1.0F / 12, in[3] - in[4]));
  out[2] = times(1.0F / 6, far_sum, sum + in[5]);
}

// Applies a 1-D transform to the columns of an In x In square, and then to its rows.
template <int64_t In, int64_t Out, auto Apply, class Load, class Store>
HWY_INLINE void transform(Load load, Store store) {
  using Values = decltype(load(0, 0));
  Values half[Out][In];
  Values in[In];
  Values out[Out];
#pragma GCC unroll 6
  for (int64_t x = 0; x < In; ++x) {
    for (int64_t y = 0; y < In; ++y) in[y] = load(y, x);
    Apply(in, out);
    for (int64_t y = 0; y < Out; ++y) half[y][x] = out[y];
  }
#pragma GCC unroll 6
  for (int64_t y = 0; y < Out; ++y) {
    Apply(half[y], out);
    for (int64_t x = 0; x < Out; ++x) store(y, x, out[x]);
  }
}

// A square of pixels in an image, which may reach over its edges.
struct Patch {
  int64_t origin;  // index of its first element; may lie outside the tensor
  int64_t row_stride;
  int64_t column_stride;
  unsigned rows_inside;  // a bit for each
  unsigned columns_inside;

  [[nodiscard]] bool holds(int64_t y, int64_t x) const {
    return ((rows_inside >> y) & (columns_inside >> x) & 1U) != 0;
  }
  [[nodiscard]] int64_t at(int64_t y, int64_t x) const {
    return origin + y * row_stride + x * column_stride;
  }
};

inline Patch patch_at(int64_t image, int64_t top, int64_t left, int64_t height, int64_t width,
                      int64_t channels) {
  Patch patch{((image * height + top) * width + left) * channels, width * channels, channels, 0, 0};
  for (unsigned i = 0; i < kSide; ++i) {
    if (top + i >= 0 && top + i < height) patch.rows_inside |= 1U << i;
    if (left + i >= 0 && left + i < width) patch.columns_inside |= 1U << i;
  }
  return patch;
}

}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
