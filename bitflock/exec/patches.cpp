#include "bitflock/exec/patches.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index.h>

#include "bitflock/exec/window.h"

namespace bitflock {

at::Tensor patches_of(const Node& layer, const at::Tensor& input, at::IntArrayRef weights,
                      std::int64_t per_image) {
  if (layer.op != "Conv") return input.reshape({1, -1, input.size(-1)});
  const kernels::ConvShape shape = conv_shape(layer, input.sizes(), weights);
  const TorchWindow window(shape, true);
  at::Tensor windows = window.padded(input, 0);
  for (const std::int64_t axis : {0, 1}) {
    const std::int64_t dilation = window.dilation[axis];
    windows =
        windows.unfold(2 + axis, (window.kernel[axis] - 1) * dilation + 1, window.stride[axis])
            .slice(-1, 0, INT64_MAX, dilation);
  }
  const std::int64_t stride = shape.output_pixels() / per_image | 1;  // odd, to miss no column
  const at::Tensor pixels =
      at::arange(stride / 2, shape.output_pixels(), stride, input.options().dtype(at::kLong));
  const at::Tensor row = pixels.div(shape.columns.output, "floor");
  return at::index(windows.permute({2, 3, 0, 4, 5, 1}),
                   c10::List<std::optional<at::Tensor>>({row, pixels - row * shape.columns.output}))
      .unflatten(4, {shape.groups, -1})
      .movedim(4, 0)
      .flatten(3)
      .flatten(1, 2);
}

}  // namespace bitflock
