// Convolutions and matrix products.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/ones.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/stack.h>
#include <algorithm>
#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/exec/window.h"

namespace bitflock {
namespace {

Tensors conv(Call call) {
  if (call[0].dim() != 4) {
    const Sweeps sweeps = sweeps_of(call.node, call[0].sizes().slice(2), call[1].sizes().slice(2));
    const Ints ones(sweeps.size(), 1);
    const Ints zeros(sweeps.size(), 0);
    return {at::convolution(padded_for(sweeps, call[0], 0), call[1], call[2],
                            call.node.attribute<Ints>("strides", ones), zeros,
                            call.node.attribute<Ints>("dilations", ones), false, zeros,
                            call.node.integer("group", 1))};
  }
  const kernels::ConvShape shape = conv_shape(call.node, call[0].sizes(), call[1].sizes());
  const TorchWindow window(shape);
  return {at::convolution(window.padded(call[0], 0).contiguous(at::MemoryFormat::ChannelsLast),
                          call[1], call[2], window.stride, window.padding, window.dilation, false,
                          {0, 0}, shape.groups)};
}

Tensors conv_transpose(Call call) {
  const auto axes = static_cast<std::size_t>(call[0].dim() - 2);
  const auto list = [&](const char* key, std::size_t size, std::int64_t fallback) {
    return call.node.attribute<Ints>(key, Ints(size, fallback));
  };
  const Ints strides = list("strides", axes, 1);
  const auto automatic = call.node.attribute<std::string>("auto_pad", "NOTSET");
  const Ints wanted = list("output_shape", 0, 0);
  const auto convolve = [&](const at::Tensor& bias, const Ints& padding, const Ints& extra) {
    return at::convolution(call[0], call[1], bias, strides, padding, list("dilations", axes, 1),
                           true, extra, call.node.integer("group", 1));
  };
  // LibTorch crops by itself where both ends are alike, which saves two passes.
  const Ints pads = list("pads", 2 * axes, 0);
  const Ints ahead = at::IntArrayRef(pads).slice(0, axes).vec();
  if (wanted.empty() && automatic == "NOTSET" && at::IntArrayRef(pads).slice(axes) == ahead &&
      std::ranges::equal(list("output_padding", axes, 0), strides, std::less()))
    return {convolve(call[2], ahead, list("output_padding", axes, 0))};
  const at::Tensor whole = convolve({}, Ints(axes, 0), Ints(axes, 0));
  Ints last_axis_first;
  for (std::size_t axis = axes; axis-- > 0;) {
    const std::int64_t extra = list("output_padding", axes, 0).at(axis);
    std::int64_t before = pads.at(axis);
    std::int64_t after = pads.at(axes + axis);
    if (!wanted.empty() || automatic.starts_with("SAME")) {
      const std::int64_t size = wanted.empty() ? call[0].sizes()[axis + 2] * strides.at(axis)
                                               : wanted.at(wanted.size() - axes + axis);
      const std::int64_t total = whole.sizes()[axis + 2] + extra - size;
      before = std::max<std::int64_t>(0, automatic == "SAME_UPPER" ? total / 2 : total - total / 2);
      after = total - before;
    }
    last_axis_first.insert(last_axis_first.end(), {-before, extra - after});
  }
  const at::Tensor cropped = at::constant_pad_nd(whole, last_axis_first);
  return {call[2].defined() ? cropped + along_axis(call[2], cropped, 1) : cropped};
}

Tensors einsum(Call call) {
  return {at::einsum(call.node.attribute<std::string>("equation"),
                     at::TensorList(call.inputs.data(), call.inputs.size()))};
}

Tensors attention(Call call) {
  const Node& node = call.node;
  TORCH_CHECK(!call[4].defined() && !call[6].defined(), "cached keys and values are not supported");
  TORCH_CHECK(node.integer("left_window_size", -1) < 0 && node.integer("right_window_size", -1) < 0,
              "windows are not supported");
  const bool flat = call[0].dim() == 3;
  const auto heads_of = [&](std::size_t input, const char* count) {
    return flat
               ? call[input].unflatten(2, {node.attribute<std::int64_t>(count), -1}).transpose(1, 2)
               : call[input];
  };
  const at::Tensor queries = heads_of(0, "q_num_heads");
  const auto shared = [&](std::size_t input) {
    const at::Tensor heads = heads_of(input, "kv_num_heads");
    return heads.repeat_interleave(queries.size(1) / heads.size(1), 1);
  };
  const auto scale =
      node.attribute<float>("scale", 1 / std::sqrt(static_cast<float>(queries.size(3))));
  at::Tensor scores = queries.matmul(shared(1).mT()) * scale;
  if (const auto cap = node.attribute<float>("softcap", 0); cap > 0)
    scores = (scores / cap).tanh() * cap;
  if (call[3].defined())
    scores = call[3].is_floating_point() ? scores + call[3]
                                         : scores.masked_fill(call[3].logical_not(), -INFINITY);
  if (node.integer("is_causal", 0) != 0)
    scores = scores + (at::ones(scores.sizes().slice(2), scores.options()) * -INFINITY).triu(1);
  const at::Tensor sees_nothing = scores.isneginf().all(-1, true);
  const at::Tensor result = scores.masked_fill(sees_nothing, 0)
                                .softmax(-1)
                                .masked_fill(sees_nothing, 0)
                                .matmul(shared(2));
  return {flat ? result.transpose(1, 2).flatten(2) : result};
}

Tensors rotary_embedding(Call call) {
  const bool flat = call[0].dim() == 3;
  const at::Tensor heads = flat ? call[0].unflatten(2, {call.node.integer("num_heads", 1), -1})
                                : call[0].transpose(1, 2);
  std::int64_t width = call.node.integer("rotary_embedding_dim", 0);
  if (width == 0) width = heads.size(3);
  const auto by_place = [&](const at::Tensor& table) {
    return (call[3].defined() ? at::embedding(table, call[3]) : table)
        .unsqueeze(2)
        .slice(3, 0, width / 2);
  };
  const std::int64_t axis = call.node.integer("interleaved", 0) != 0 ? 4 : 3;
  const Tensors pairs =
      heads.slice(3, 0, width).unflatten(3, axis == 4 ? Ints{-1, 2} : Ints{2, -1}).unbind(axis);
  const at::Tensor cosine = by_place(call[1]);
  const at::Tensor sine = by_place(call[2]);
  const at::Tensor turned =
      at::stack({cosine * pairs[0] - sine * pairs[1], sine * pairs[0] + cosine * pairs[1]}, axis);
  const at::Tensor whole = at::cat({turned.flatten(3), heads.slice(3, width)}, 3);
  return {flat ? whole.flatten(2) : whole.transpose(1, 2)};
}

Tensors gemm(Call call) {
  const at::Tensor left = call.node.integer("transA", 0) != 0 ? call[0].mT() : call[0];
  const at::Tensor right = call.node.integer("transB", 0) != 0 ? call[1].mT() : call[1];
  const auto alpha = call.node.attribute<float>("alpha", 1);
  const at::Tensor product = alpha == 1 ? left.matmul(right) : left.matmul(right) * alpha;
  return {call[2].defined() ? product.add(call[2], call.node.attribute<float>("beta", 1))
                            : product};
}

}  // namespace

std::vector<Operator> layer_operators() {
  return {
      {"Attention", 3, attention},
      {"Conv", 2, conv, kMultiplies | kConvolves | kHasWeights | kHasBias | kInOpset11},
      {"ConvTranspose", 2, conv_transpose,
       kMultiplies | kConvolves | kFiltersOnSecondAxis | kHasWeights | kHasBias | kInOpset11},
      {"Einsum", 1, einsum},
      {"Gemm", 2, gemm, kMultiplies | kHasWeights | kHasBias | kInOpset11},
      {"MatMul", 2, [](Call call) { return Tensors{call[0].matmul(call[1])}; },
       kMultiplies | kHasWeights | kInOpset11},
      {"RotaryEmbedding", 3, rotary_embedding},
  };
}

}  // namespace bitflock
