#pragma once

#include "bitflock/kernels/conv_shape.h"
#include "tests/kernels/every_target.h"

namespace bitflock::kernels {

inline Sweep random_sweep(Random& random, std::int64_t kernel, std::int64_t stride,
                          std::int64_t dilation) {
  const std::int64_t span = (kernel - 1) * dilation + 1;
  Sweep sweep{span + 2 + random.below(12), 0, kernel, stride, dilation, random.below(kernel),
              random.below(kernel)};
  sweep.output = (sweep.input + sweep.pad + sweep.pad_after - span) / stride + 1;
  return sweep;
}

inline Sweep any_sweep(Random& random) {
  const std::int64_t kernel = 1 + random.below(4);
  const std::int64_t stride = 1 + random.below(3);
  return random_sweep(random, kernel, stride, 1 + random.below(2));
}

inline std::size_t inputs(const ConvShape& shape) {
  return shape.batch * shape.input_pixels() * shape.channels;
}
inline std::size_t outputs(const ConvShape& shape) {
  return shape.batch * shape.output_pixels() * shape.filters;
}
inline std::size_t weights(const ConvShape& shape) {
  return shape.filters * shape.taps() * shape.channels / shape.groups;
}

// The definition of a convolution: calls product(output, input, weight) with the index of each.
template <class Product>
void for_each_product(const ConvShape& shape, Product product) {
  const std::int64_t depth = shape.channels / shape.groups;
  for (std::int64_t output = 0; output < static_cast<std::int64_t>(outputs(shape)); ++output) {
    const std::int64_t filter = output % shape.filters;
    const std::int64_t pixel = output / shape.filters % shape.output_pixels();
    const std::int64_t image = output / shape.filters / shape.output_pixels();
    const std::int64_t first_channel = filter / (shape.filters / shape.groups) * depth;
    for (std::int64_t tap = 0; tap < shape.taps(); ++tap) {
      const std::int64_t y =
          shape.rows.source(pixel / shape.columns.output, tap / shape.columns.kernel);
      const std::int64_t x =
          shape.columns.source(pixel % shape.columns.output, tap % shape.columns.kernel);
      if (!shape.rows.holds(y) || !shape.columns.holds(x)) continue;
      const std::int64_t input =
          ((image * shape.rows.input + y) * shape.columns.input + x) * shape.channels +
          first_channel;
      for (std::int64_t c = 0; c < depth; ++c)
        product(output, input + c, (filter * shape.taps() + tap) * depth + c);
    }
  }
}

}  // namespace bitflock::kernels
