#include "bitflock/kernels/matrix_product.h"

#include <algorithm>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/matrix_product.cpp"
#include <hwy/cache_control.h>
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
  bool is_first;       // else it adds to the product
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
    for (int64_t i = 0; i < Rows * Vectors; ++i) sums[i] = hn::Zero(d);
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
        hn::StoreU(block.is_first ? sums[i] : sums[i] + hn::LoadU(d, to), d, to);
      } else if (block.is_first) {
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

// Three vectors, or two where a single one would be left.
template <class D>
int64_t panel_columns(D d, int64_t left) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  return std::min(left, hwy::DivCeil(left, lanes) == 4 ? 2 * lanes : 3 * lanes);
}

template <class D>
void pack_panel(D d, const Strided& right, int64_t first, int64_t columns, float* panel) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const int64_t width = hwy::DivCeil(columns, lanes) * lanes;
  if (columns < width) std::fill_n(panel, right.rows * width, 0.0F);
  if (right.column_step != 1) {
    for (int64_t c = 0; c < columns; ++c) {
      const float* from = right.values + (first + c) * right.column_step;
      for (int64_t k = 0; k < right.rows; ++k) panel[k * width + c] = from[k * right.row_step];
    }
    return;
  }
  constexpr int64_t kRowsAhead = 12;
  for (int64_t k = 0; k < right.rows; ++k) {
    const float* from = right.values + k * right.row_step + first;
    int64_t c = 0;
    for (; c + lanes <= columns; c += lanes) {
      hwy::Prefetch(from + kRowsAhead * right.row_step + c);
      hn::Store(hn::LoadU(d, from + c), d, panel + k * width + c);
    }
    for (; c < columns; ++c) panel[k * width + c] = from[c];
  }
}

// `panel_at(first row, rows, first column, columns)` gives that part of the right-hand matrix.
template <class D, class PanelAt>
void multiply_with(D d, const Strided& left, int64_t all_columns, PanelAt panel_at,
                   float* product) {
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(D()));
  constexpr int64_t kRows = kLanes == 16 ? 8 : 4;  // as many sums as there are registers for
  const int64_t depth_at_once = even_part(left.columns, kDepthAtOnce);
  for (int64_t top = 0; top < left.rows; top += kRowsAtOnce) {
    for (int64_t deep = 0; deep < left.columns; deep += depth_at_once) {
      const Strided part = {left.values + top * left.row_step + deep * left.column_step,
                            std::min(kRowsAtOnce, left.rows - top),
                            std::min(depth_at_once, left.columns - deep), left.row_step,
                            left.column_step};
      for (int64_t first = 0, columns = 0; first < all_columns; first += columns) {
        columns = panel_columns(d, all_columns - first);
        const Block block = {part,        panel_at(deep, part.columns, first, columns),
                             deep == 0,   product + top * all_columns + first,
                             all_columns, columns};
        if (columns <= kLanes) {
          multiply_rows<8, 1>(d, block);
        } else if (columns <= 2 * kLanes) {
          multiply_rows<kLanes == 16 ? 8 : 6, 2>(d, block);
        } else {
          multiply_rows<kRows, 3>(d, block);
        }
      }
    }
  }
}

// Calls body(tag) with vectors that are not much wider than so many columns.
template <class Body>
HWY_INLINE void with_tag_for(int64_t columns, Body body) {
  // NOLINTNEXTLINE(bugprone-branch-clone): they differ only where vectors are wide
  if (columns <= 4) {
    body(hn::CappedTag<float, 4>());
  } else if (columns <= 8) {
    body(hn::CappedTag<float, 8>());
  } else {
    body(hn::ScalableTag<float>());
  }
}

void multiply_matrices(const Strided& left, const Strided& right, float* product) {
  with_tag_for(right.columns, [&](auto d) HWY_ATTR {
    HWY_ALIGN float panel[kDepthAtOnce * 3 * hn::MaxLanes(decltype(d)())];
    const auto panel_at = [&](int64_t deep, int64_t rows, int64_t first, int64_t columns) HWY_ATTR {
      pack_panel(d,
                 {right.values + deep * right.row_step, rows, 0, right.row_step, right.column_step},
                 first, columns, panel);
      return panel;
    };
    multiply_with(d, left, right.columns, panel_at, product);
  });
}

PackedMatrix pack_panels(const Strided& right) {
  PackedMatrix packed{allocate<float>(right.rows * hwy::DivCeil(right.columns, 16) * 16),
                      right.columns};
  with_tag_for(right.columns, [&](auto d) HWY_ATTR {
    for (int64_t first = 0, columns = 0; first < right.columns; first += columns) {
      columns = panel_columns(d, right.columns - first);
      pack_panel(d, right, first, columns, &packed.values[first * right.rows]);
    }
  });
  return packed;
}

void multiply_packed(const Strided& left, const PackedMatrix& right, float* product) {
  with_tag_for(right.columns, [&](auto d) HWY_ATTR {
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    const auto panel_at = [&](int64_t deep, int64_t /*rows*/, int64_t first, int64_t columns) {
      return &right.values[first * left.columns + deep * hwy::DivCeil(columns, lanes) * lanes];
    };
    multiply_with(d, left, right.columns, panel_at, product);
  });
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(multiply_matrices);
HWY_EXPORT(pack_panels);
HWY_EXPORT(multiply_packed);

PackedMatrix pack_matrix(const Strided& right) { return HWY_DYNAMIC_DISPATCH(pack_panels)(right); }

void matrix_product(const Strided& left, const Strided& right, std::span<float> product) {
  HWY_DYNAMIC_DISPATCH(multiply_matrices)(left, right, product.data());
}

void matrix_product(const Strided& left, const PackedMatrix& right, float* product) {
  HWY_DYNAMIC_DISPATCH(multiply_packed)(left, right, product);
}

}  // namespace bitflock::kernels
#endif
