#include "bitflock/kernels/matrix_product.h"

#include <algorithm>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/matrix_product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

constexpr int64_t kDepthAtOnce = 128;
constexpr int64_t kRowsAtOnce = 384;

// Some columns of the product, over some of the depth.
struct Block {
  Strided left;
  const float* panel;  // [depth][whole vectors]
  const float* start;  // whole vectors that each row starts from; null to add to the product
  float* product;
  int64_t product_step;
  int64_t columns;
};

template <int64_t Rows, int64_t Vectors, class D>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): one body keeps its sums in registers
HWY_NOINLINE void multiply_rows(D d, Block block) {
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(D()));
  const int64_t row_step = block.left.row_step;
  const int64_t column_step = block.left.column_step;
  const int64_t depth = block.left.columns;
  const int64_t last_columns = block.columns - (Vectors - 1) * kLanes;
  for (; block.left.rows >= Rows; block.left.rows -= Rows, block.left.values += Rows * row_step,
                                  block.product += Rows * block.product_step) {
    hn::Vec<D> sums[Rows * Vectors];
#pragma GCC unroll 24
    for (int64_t i = 0; i < Rows * Vectors; ++i)
      sums[i] =
          block.start != nullptr ? hn::Load(d, block.start + i % Vectors * kLanes) : hn::Zero(d);
    const float* column = block.left.values;
    for (const float* row = block.panel; row != block.panel + depth * Vectors * kLanes;
         row += Vectors * kLanes, column += column_step) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < Rows * Vectors; ++i)
        sums[i] = hn::MulAdd(hn::Set(d, column[i / Vectors * row_step]),
                             hn::Load(d, row + i % Vectors * kLanes), sums[i]);
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < Rows * Vectors; ++i) {
      float* to = block.product + i / Vectors * block.product_step + i % Vectors * kLanes;
      if (i % Vectors < Vectors - 1 || last_columns == kLanes) {
        hn::StoreU(block.start != nullptr ? sums[i] : sums[i] + hn::LoadU(d, to), d, to);
      } else if (block.start != nullptr) {
        hn::BlendedStore(sums[i], hn::FirstN(d, last_columns), d, to);
      } else {
        HWY_ALIGN float spare[kLanes];
        hn::Store(sums[i], d, spare);
        for (int64_t c = 0; c < last_columns; ++c) to[c] += spare[c];
      }
    }
  }
  if constexpr (Rows > 1) {
    if (block.left.rows > 0) multiply_rows<Rows / 2, Vectors>(d, block);
  }
}

template <class D>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop for each level of blocking
void multiply_with(D d, const Strided& left, const Strided& right, std::span<const float> bias,
                   std::span<float> product) {
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(D()));
  constexpr int64_t kRows =
      kLanes == 16 ? 8 : 4;  // by three vectors, as many sums as there are registers for
  constexpr int64_t kColumns = 3 * kLanes;
  HWY_ALIGN float panel[kDepthAtOnce * kColumns];
  HWY_ALIGN float start[kColumns];
  for (int64_t top = 0; top < left.rows; top += kRowsAtOnce) {
    for (int64_t deep = 0; deep < left.columns; deep += kDepthAtOnce) {
      const Strided part = {left.values + top * left.row_step + deep * left.column_step,
                            std::min(kRowsAtOnce, left.rows - top),
                            std::min(kDepthAtOnce, left.columns - deep), left.row_step,
                            left.column_step};
      for (int64_t first = 0; first < right.columns; first += kColumns) {
        const int64_t columns = std::min(kColumns, right.columns - first);
        const int64_t width = hwy::DivCeil(columns, kLanes) * kLanes;
        if (columns < width) std::fill_n(panel, part.columns * width, 0.0F);
        for (int64_t k = 0; k < part.columns; ++k) {
          const float* from =
              right.values + (deep + k) * right.row_step + first * right.column_step;
          int64_t c = 0;
          for (; right.column_step == 1 && c + kLanes <= columns; c += kLanes)
            hn::Store(hn::LoadU(d, from + c), d, panel + k * width + c);
          for (; c < columns; ++c) panel[k * width + c] = from[c * right.column_step];
        }
        for (int64_t c = 0; c < width; ++c)
          start[c] = c < columns && !bias.empty() ? bias[first + c] : 0;
        const Block block = {part,
                             panel,
                             deep == 0 ? start : nullptr,
                             &product[top * right.columns + first],
                             right.columns,
                             columns};
        if (width == kLanes) {
          multiply_rows<8, 1>(d, block);
        } else if (width == 2 * kLanes) {
          multiply_rows<kRows, 2>(d, block);
        } else {
          multiply_rows<kRows, 3>(d, block);
        }
      }
    }
  }
}

void multiply_matrices(const Strided& left, const Strided& right, std::span<const float> bias,
                       std::span<float> product) {
  // NOLINTNEXTLINE(bugprone-branch-clone): they differ only where vectors are wide
  if (right.columns <= 4) {
    multiply_with(hn::CappedTag<float, 4>(), left, right, bias, product);
  } else if (right.columns <= 8) {
    multiply_with(hn::CappedTag<float, 8>(), left, right, bias, product);
  } else {
    multiply_with(hn::ScalableTag<float>(), left, right, bias, product);
  }
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(multiply_matrices);

void matrix_product(const Strided& left, const Strided& right, std::span<const float> bias,
                    std::span<float> product) {
  HWY_DYNAMIC_DISPATCH(multiply_matrices)(left, right, bias, product);
}

}  // namespace bitflock::kernels
#endif
