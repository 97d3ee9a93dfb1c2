#pragma once

// The float32 products behind all three passes of a 1x1 convolution, for any CPU. Unlike a BLAS, it
// stays quick when two of the three sizes are tiny.

#include <cstdint>
#include <span>

#include "bitflock/kernels/buffer.h"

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

/// A right-hand matrix in the order in which this CPU's product reads it.
struct PackedMatrix {
  Buffer<float> values;
  std::int64_t columns = 0;
};

PackedMatrix pack_matrix(const Strided& right);

/// product = left right, row by row.
void matrix_product(const Strided& left, const Strided& right, std::span<float> product);
void matrix_product(const Strided& left, const PackedMatrix& right, float* product);

}  // namespace bitflock::kernels
