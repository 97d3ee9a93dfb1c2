// Operators that merge a window of each channel, and those that spread values over windows again.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/ones.h>
#include <c10/util/accumulate.h>

#include "bitflock/exec/operators.h"
#include "bitflock/exec/window.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

Sweeps pool_sweeps(Call call) {
  return sweeps_of(call.node, call[0].sizes().slice(2), call.node.attribute<Ints>("kernel_shape"));
}

// Each element's place in a tensor of these sizes.
at::Tensor places_in(const Ints& sizes, const at::Tensor& like) {
  return at::arange(c10::multiply_integers(sizes), like.options().dtype(at::kLong)).reshape(sizes);
}

Tensors max_pool(Call call) {
  const bool wants_places = call.node.outputs.size() > 1;
  if (call[0].dim() == 4 && call[0].is_floating_point() && !wants_places) {
    const TorchWindow window(pool_shape(call.node, call[0].sizes()));
    return {at::max_pool2d(window.padded(call[0], -INFINITY), window.kernel, window.stride,
                           window.padding, window.dilation)};
  }
  const Sweeps sweeps = pool_sweeps(call);
  const at::Tensor values = call[0].is_floating_point() ? call[0] : call[0].to(at::kDouble);
  const auto [largest, taps] = windows_of(sweeps, padded_for(sweeps, values, -INFINITY)).max(-1);
  if (!wants_places) return {largest.to(call[0].scalar_type())};
  Ints sizes = call[0].sizes().vec();
  Ints order = counting(sizes.size());
  if (call.node.integer("storage_order", 0) != 0) {
    std::reverse(sizes.begin() + 2, sizes.end());
    std::reverse(order.begin() + 2, order.end());
  }
  const at::Tensor places = padded_for(sweeps, places_in(sizes, taps).permute(order), -1);
  return {largest.to(call[0].scalar_type()),
          windows_of(sweeps, places).gather(-1, taps.unsqueeze(-1)).squeeze(-1)};
}

at::Tensor window_sums(const Sweeps& sweeps, const at::Tensor& padded) {
  if (sweeps.size() != 2 || sweeps[0].dilation * sweeps[1].dilation != 1)
    return windows_of(sweeps, padded).sum(-1);
  return at::avg_pool2d(padded, {sweeps[0].kernel, sweeps[1].kernel},
                        {sweeps[0].stride, sweeps[1].stride}, {0, 0}, false, true, 1);
}

Tensors average_pool(Call call) {
  const Sweeps sweeps = pool_sweeps(call);
  // What counts towards the divisor: the image, its declared pads if asked, and never the
  // overhang of ceil_mode.
  Sweeps counted = sweeps;
  Ints sizes = {1, 1};
  for (kernels::Sweep& sweep : counted) {
    TORCH_CHECK(std::max(sweep.pad, sweep.pad_after) <= (sweep.kernel - 1) * sweep.dilation,
                "some of its windows hold only padding");
    if (call.node.integer("count_include_pad", 0) != 0)
      sweep.input += std::exchange(sweep.pad, 0) + sweep.pad_after;
    sizes.push_back(sweep.input);
  }
  return {window_sums(sweeps, padded_for(sweeps, call[0], 0)) /
          window_sums(counted, padded_for(counted, at::ones(sizes, call[0].options()), 0))};
}

Tensors lp_pool(Call call) {
  const Sweeps sweeps = pool_sweeps(call);
  return {windows_of(sweeps, padded_for(sweeps, call[0], 0)).norm(call.node.integer("p", 2), -1)};
}

Tensors global_pool(Call call) {
  Ints axes;
  for (std::int64_t axis = 2; axis < call[0].dim(); ++axis) axes.push_back(axis);
  TORCH_CHECK(!axes.empty(), "its input has no spatial axes");
  if (call.node.op == "GlobalLpPool") return {call[0].norm(call.node.integer("p", 2), axes, true)};
  return {call.node.op == "GlobalMaxPool" ? call[0].amax(axes, true) : call[0].mean(axes, true)};
}

// As in ONNX Runtime and PyTorch, the places are those in a tensor of the output's size.
Tensors max_unpool(Call call) {
  const auto kernel = call.node.attribute<Ints>("kernel_shape");
  const auto strides = call.node.attribute<Ints>("strides", Ints(kernel.size(), 1));
  const auto pads = call.node.attribute<Ints>("pads", Ints(2 * kernel.size(), 0));
  Ints sizes = call[0].sizes().vec();
  for (std::size_t axis = 0; axis < kernel.size(); ++axis)
    sizes.at(axis + 2) = (sizes.at(axis + 2) - 1) * strides.at(axis) + kernel[axis] -
                         pads.at(axis) - pads.at(axis + kernel.size());
  if (call[2].defined()) sizes = to_ints(call[2]);
  const at::Tensor zeros = call[0].new_zeros({c10::multiply_integers(sizes)});
  return {zeros.scatter(0, call[1].flatten(), call[0].flatten()).reshape(sizes)};
}

Tensors columns_to_image(Call call) {
  Ints sizes = to_ints(call[1]);
  const Ints block = to_ints(call[2]);
  const Sweeps sweeps = sweeps_of(call.node, sizes, block);
  const std::int64_t pixels = c10::multiply_integers(sizes);
  sizes.insert(sizes.begin(), {1, 1});
  // What falls on the padding goes to one more pixel, which is dropped.
  const at::Tensor places =
      windows_of(sweeps, padded_for(sweeps, places_in(sizes, call[0]), pixels)).movedim(-1, 0);
  const at::Tensor columns = call[0].reshape({call[0].size(0), -1, places.numel()});
  sizes[0] = columns.size(0);
  sizes[1] = columns.size(1);
  return {columns.new_zeros({sizes[0], sizes[1], pixels + 1})
              .index_add(2, places.flatten(), columns)
              .slice(2, 0, pixels)
              .reshape(sizes)};
}

}  // namespace

std::vector<Operator> pooling_operators() {
  return {
      {"AveragePool", 1, average_pool, kPools | kInOpset11},
      {"Col2Im", 3, columns_to_image, kTakesNumbers},
      {"GlobalAveragePool", 1, global_pool, kPoolsGlobally | kInOpset11},
      {"GlobalLpPool", 1, global_pool, kPoolsGlobally},
      {"GlobalMaxPool", 1, global_pool, kPoolsGlobally | kInOpset11},
      {"LpPool", 1, lp_pool, kPools},
      {"MaxPool", 1, max_pool,
       kMovesValues | kPools | kGivesPlacesToo | kTakesBfloat16 | kInOpset11, 2},
      {"MaxUnpool", 2, max_unpool},
  };
}

}  // namespace bitflock
