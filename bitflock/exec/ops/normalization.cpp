// Operators that scale values by statistics of their neighbours.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

float epsilon_of(Call call) { return call.node.attribute<float>("epsilon", 1e-5F); }
std::int64_t first_axis(Call call) {
  return at::maybe_wrap_dim(call.node.integer("axis", -1), call[0].dim());
}

at::Tensor normalize(Call call, const at::Tensor& mean, const at::Tensor& variance, bool measure) {
  for (const at::Tensor& per_channel : call.inputs.subspan(1, 4)) {
    TORCH_CHECK(per_channel.dim() == 1 && per_channel.size(0) == call[0].size(1),
                "its parameters do not fit its input");
  }
  return std::get<0>(at::native_batch_norm(call[0], call[1], call[2], mean, variance, measure, 1,
                                           epsilon_of(call)));
}

Tensors batch_norm(Call call) { return {normalize(call, call[3], call[4], false)}; }

Tensors live_batch_norm(Call call) {
  // One value has no variance; such a slice takes the running statistics and confirms them.
  const bool frozen = call[5].defined() && call[5].item<float>() != 0;
  if (frozen || call[0].numel() == call[0].size(1))
    return {batch_norm(call).front(), call[3], call[4]};
  const at::Tensor mean = at::zeros_like(call[3]);
  const at::Tensor variance = at::zeros_like(call[4]);
  return {normalize(call, mean, variance, true), mean, variance};
}

Tensors layer_norm(Call call) {
  const at::IntArrayRef sizes = call[0].sizes().slice(first_axis(call));
  if (call[1].sizes() == sizes && (!call[2].defined() || call[2].sizes() == sizes))
    return {at::layer_norm(call[0], sizes, call[1], call[2], epsilon_of(call))};
  const at::Tensor scaled = at::layer_norm(call[0], sizes, {}, {}, epsilon_of(call)) * call[1];
  return {call[2].defined() ? scaled + call[2] : scaled};
}

Tensors rms_norm(Call call) {
  const at::Tensor rows = call[0].flatten(first_axis(call));
  return {(rows / (rows.square().mean(-1, true) + epsilon_of(call)).sqrt()).reshape_as(call[0]) *
          call[1]};
}

Tensors group_norm(Call call) {
  const std::int64_t channels = call[0].size(1);
  // Before opset 21, a group's channels shared one gain and one offset.
  const auto by_channel = [&](const at::Tensor& values) {
    return values.repeat_interleave(channels / values.size(0), 0);
  };
  return {at::group_norm(call[0].contiguous(), call.node.integer("num_groups", channels),
                         by_channel(call[1]), by_channel(call[2]), epsilon_of(call))};
}

Tensors lp_norm(Call call) {
  const at::Tensor length = call[0].norm(call.node.integer("p", 2), {first_axis(call)}, true);
  return {call[0] / length.masked_fill(length == 0, 1)};
}

Tensors mean_variance_norm(Call call) {
  const auto axes = call.node.attribute<Ints>("axes", Ints{0, 2, 3});
  const at::Tensor centred = call[0] - call[0].mean(axes, true);
  return {centred / (centred.square().mean(axes, true).sqrt() +
                     call.node.attribute<float>("epsilon", 1e-9F))};
}

Tensors hardmax(Call call) {
  const std::int64_t axis = first_axis(call);
  return {at::zeros_like(call[0]).scatter(axis, call[0].argmax(axis, true), 1)};
}

Tensors local_response_norm(Call call) {
  const auto size = call.node.attribute<std::int64_t>("size");
  const at::Tensor squares =
      at::constant_pad_nd(call[0].square().movedim(1, -1), {(size - 1) / 2, size / 2});
  const at::Tensor power = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1);
  const at::Tensor base =
      power * call.node.attribute<float>("alpha", 1e-4F) + call.node.attribute<float>("bias", 1);
  return {call[0] / base.pow(call.node.attribute<float>("beta", 0.75F))};
}

}  // namespace

std::vector<Operator> normalization_operators() {
  return {
      {"BatchNormalization", 5, batch_norm,
       kNormalizesChannels | kHasWeights | kHasBias | kTakesBfloat16 | kInOpset11},
      {"GroupNormalization", 3, group_norm, kHasWeights | kHasBias},
      {"Hardmax", 1, hardmax},
      {"InstanceNormalization", 3, group_norm, kNormalizesChannels | kHasWeights | kHasBias},
      {"LRN", 1, local_response_norm},
      {"LayerNormalization", 2, layer_norm, kNormalizesRows | kHasWeights | kHasBias},
      {"LogSoftmax", 1, [](Call call) { return Tensors{call[0].log_softmax(first_axis(call))}; }},
      {"LpNormalization", 1, lp_norm},
      {"MeanVarianceNormalization", 1, mean_variance_norm},
      {"RMSNormalization", 2, rms_norm, kNormalizesRows | kHasWeights},
      {"Softmax", 1, [](Call call) { return Tensors{call[0].softmax(first_axis(call))}; },
       kGivesProbabilities | kInOpset11},
      {kLiveBatchNorm, 5, live_batch_norm, kHasWeights | kHasBias | kTakesSwitch | kTakesBfloat16,
       3},
  };
}

}  // namespace bitflock
