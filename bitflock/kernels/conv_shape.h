#pragma once

#include <cstdint>

namespace bitflock::kernels {

/// How a window moves along one axis of an image.
struct Sweep {
  std::int64_t input;
  std::int64_t output;
  std::int64_t kernel;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t pad = 0;  // before the first element
  std::int64_t pad_after = 0;

  /// Elements of the padded axis that any window touches.
  [[nodiscard]] std::int64_t reach() const {
    return (output - 1) * stride + (kernel - 1) * dilation + 1;
  }
  [[nodiscard]] std::int64_t source(std::int64_t position, std::int64_t tap) const {
    return position * stride + tap * dilation - pad;
  }
  [[nodiscard]] bool holds(std::int64_t index) const { return index >= 0 && index < input; }
};

/// A 2-D convolution or pooling. Images are [batch, rows, columns, channels], and weights are
/// [filters, rows, columns, channels / groups].
struct ConvShape {
  std::int64_t batch;
  std::int64_t channels;
  std::int64_t filters;
  std::int64_t groups;
  Sweep rows;
  Sweep columns;

  [[nodiscard]] std::int64_t input_pixels() const { return rows.input * columns.input; }
  [[nodiscard]] std::int64_t output_pixels() const { return rows.output * columns.output; }
  [[nodiscard]] std::int64_t taps() const { return rows.kernel * columns.kernel; }
  /// Whether it is one matrix product over the pixels.
  [[nodiscard]] bool is_pointwise() const {
    const auto is_plain = [](const Sweep& sweep) {
      return sweep.kernel == 1 && sweep.stride == 1 && sweep.pad == 0 && sweep.pad_after == 0;
    };
    return groups == 1 && is_plain(rows) && is_plain(columns);
  }
  [[nodiscard]] bool is_depthwise() const { return groups == channels && groups == filters; }
};

}  // namespace bitflock::kernels
