#pragma once

#include "bitflock/exec/step.h"
#include "bitflock/kernels/buffer.h"
#include "bitflock/kernels/rows.h"

namespace bitflock {

/// Whether fused steps can read it: floats or codes on the CPU, with an axis and an element.
bool has_rows(const Value& value);

/// How an activation lies in memory: as rows along one axis, with the other axes in their order.
class Layout {
 public:
  Layout(at::IntArrayRef sizes, std::int64_t inner_axis);
  /// The one that the tensor has, or is nearest to.
  static Layout of(const at::Tensor& tensor);

  [[nodiscard]] const Ints& sizes() const { return sizes_; }
  [[nodiscard]] std::int64_t inner_axis() const { return inner_; }
  [[nodiscard]] std::int64_t channels() const { return channels_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  /// Of a block, several of which fit in the nearest cache.
  [[nodiscard]] std::int64_t block_rows() const;

  /// Calls body(first row, rows) for the blocks of a range of rows.
  template <class Body>
  void for_blocks(std::int64_t first, std::int64_t count, Body body) const {
    const std::int64_t most = block_rows();
    for (std::int64_t done = 0; done < count; done += most)
      body(first + done, std::min(most, count - done));
  }

  [[nodiscard]] at::Tensor empty(at::ScalarType type) const;
  /// The tensor itself if it lies so, else a copy.
  [[nodiscard]] at::Tensor dense(const at::Tensor& tensor) const;
  /// From one of the tensor's rows to the next, if that is the same for all.
  [[nodiscard]] std::optional<std::int64_t> step_of(const at::Tensor& tensor) const;

 private:
  Ints sizes_;
  std::int64_t inner_;
  std::int64_t channels_;
  std::int64_t rows_ = 1;
};

/// A tensor as kernels take it. A slice of another's channels needs no copy.
class HeldRows : public kernels::Rows {
 public:
  HeldRows(const Layout& layout, const at::Tensor& tensor, float zero = 0, float unit = 1);
  HeldRows(const Layout& layout, const Value& value);

 private:
  at::Tensor held_;
};

/// Room for one block of a layout, in floats.
class Block {
 public:
  explicit Block(const Layout& layout);

  [[nodiscard]] float* data() { return values_.get(); }
  [[nodiscard]] std::span<float> rows(std::int64_t count) {
    return {data(), static_cast<std::size_t>(count * channels_)};
  }
  std::span<float> read(const kernels::Rows& from, std::int64_t first, std::int64_t count);
  /// Makes each row a copy of this one.
  void repeat(const kernels::Rows& from, std::int64_t row);
  /// Writes the sum of its rows, and begins again at zero.
  void take_sums(float* to);
  [[nodiscard]] at::Tensor take_sums();

 private:
  std::int64_t rows_;
  std::int64_t channels_;
  kernels::Buffer<float> values_;
};

/// Of one size and type. LibTorch's copy is slow where the rows are short.
void copy_rows(const at::Tensor& from, const at::Tensor& to, std::int64_t inner_axis);
/// A vector as one row.
HeldRows row_of(const at::Tensor& vector);
/// The real values in this layout and type, apart from autograd. They are copied only if need be.
at::Tensor dense_values(const Value& value, const Layout& layout, at::ScalarType type);

}  // namespace bitflock
