// Operators with weights or windows.

#include <ATen/TensorOperators.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/operators.h"
#include "bitflock/exec/window.h"

namespace bitflock {
namespace {

using Call = const OpCall&;

Tensors conv(Call call) {
  const kernels::ConvShape shape = conv_shape(call.node, call[0].sizes(), call[1].sizes());
  const TorchWindow window(shape);
  return {at::convolution(window.padded(call[0], 0).contiguous(at::MemoryFormat::ChannelsLast),
                          call[1], call[2], window.stride, window.padding, window.dilation, false,
                          {0, 0}, shape.groups)};
}

Tensors gemm(Call call) {
  const at::Tensor left = call.node.integer("transA", 0) != 0 ? call[0].mT() : call[0];
  const at::Tensor right = call.node.integer("transB", 0) != 0 ? call[1].mT() : call[1];
  const auto alpha = call.node.attribute<float>("alpha", 1);
  const at::Tensor product = alpha == 1 ? left.matmul(right) : left.matmul(right) * alpha;
  return {call[2].defined() ? product.add(call[2], call.node.attribute<float>("beta", 1))
                            : product};
}

Tensors max_pool(Call call) {
  const TorchWindow window(pool_shape(call.node, call[0].sizes()));
  return {at::max_pool2d(window.padded(call[0], -INFINITY), window.kernel, window.stride,
                         window.padding, window.dilation)};
}

Tensors average_pool(Call call) {
  const kernels::ConvShape shape = pool_shape(call.node, call[0].sizes());
  const TorchWindow window(shape, true);
  TORCH_CHECK(window.dilation == Ints(2, 1), "dilated average pooling is not supported");
  const auto window_sums = [&](const at::Tensor& padded) {
    return at::avg_pool2d(padded, window.kernel, window.stride, {0, 0}, false, true, 1);
  };
  // What counts towards the divisor: the image, its declared pads if asked, and never the
  // overhang of ceil_mode.
  const kernels::Sweep& rows = shape.rows;
  const kernels::Sweep& columns = shape.columns;
  const at::Tensor declared =
      at::constant_pad_nd(at::ones({1, 1, rows.input, columns.input}, call[0].options()),
                          {columns.pad, columns.pad_after, rows.pad, rows.pad_after},
                          call.node.integer("count_include_pad", 0));
  const at::Tensor counted = at::constant_pad_nd(
      declared, {0, columns.reach() - declared.size(3), 0, rows.reach() - declared.size(2)});
  return {window_sums(window.padded(call[0], 0)) / window_sums(counted)};
}

Tensors global_average_pool(Call call) {
  Ints axes;
  for (std::int64_t axis = 2; axis < call[0].dim(); ++axis) axes.push_back(axis);
  TORCH_CHECK(!axes.empty(), "its input has no spatial axes");
  return {call[0].mean(axes, true)};
}

at::Tensor normalize(Call call, const at::Tensor& mean, const at::Tensor& variance, bool measure) {
  return std::get<0>(at::native_batch_norm(call[0], call[1], call[2], mean, variance, measure, 1,
                                           call.node.attribute<float>("epsilon", 1e-5F)));
}

void check_channels(Call call) {
  for (const at::Tensor& per_channel : call.inputs.subspan(1)) {
    TORCH_CHECK(per_channel.dim() == 1 && per_channel.size(0) == call[0].size(1),
                "its parameters do not fit its input");
  }
}

Tensors batch_norm(Call call) {
  check_channels(call);
  return {normalize(call, call[3], call[4], false)};
}

Tensors live_batch_norm(Call call) {
  check_channels(call);
  // One value has no variance; such a slice takes the running statistics and confirms them.
  if (call[0].numel() == call[0].size(1)) return {batch_norm(call).front(), call[3], call[4]};
  const at::Tensor mean = at::zeros_like(call[3]);
  const at::Tensor variance = at::zeros_like(call[4]);
  return {normalize(call, mean, variance, true), mean, variance};
}

}  // namespace

std::vector<Operator> layer_operators() {
  return {
      {"AveragePool", 1, average_pool},
      {"BatchNormalization", 5, batch_norm},
      {"Conv", 2, conv},
      {"Gemm", 2, gemm},
      {"GlobalAveragePool", 1, global_average_pool},
      {"MatMul", 2, [](Call call) { return Tensors{call[0].matmul(call[1])}; }},
      {"MaxPool", 1, max_pool},
      {kLiveBatchNorm, 5, live_batch_norm, 3},
  };
}

}  // namespace bitflock
