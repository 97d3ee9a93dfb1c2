#pragma once

// The float32 products behind all three passes of a 1x1 convolution, for any CPU. Unlike a BLAS, it
// stays quick when two of the three sizes are tiny.

#include <cstdint>
#include <span>

namespace bitflock::kernels {

/// A matrix in any layout.
struct Strided {
  const float* values;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_step;
  std::int64_t column_step = 1;

  [[nodiscard]] Strided transposed() const {
    return {values, columns, rows, column_step, row_step};
  }
};

/// product = left right + bias, row by row. `bias` is empty, or has a value for each column.
void matrix_product(const Strided& left, const Strided& right, std::span<const float> bias,
                    std::span<float> product);

}  // namespace bitflock::kernels
