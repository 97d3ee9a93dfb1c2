#include <ATen/TensorOperators.h>

#include "bitflock/exec/coding_ops.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/step.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

Tensors add_noise(Call call) {
  const at::Tensor noise = empty_channels_last(call[0].sizes(), at::kFloat);
  const Ints keys = to_ints(call[1]);
  for (std::int64_t sample = 0; sample < noise.size(0); ++sample) {
    Random random(Key(keys.at(sample)).with(call.node.integer("stream", 0)));
    for (float& value : elements<float>(noise[sample]))
      value = static_cast<float>(random.uniform() - 0.5);
  }
  return {call[0] + to_device(noise, call[0].device())};
}

Tensors lower_bound(Call call) {
  const at::Tensor values = call[0].detach();
  const auto bound = call.node.attribute<float>("bound");
  return {with_backward(values.clamp_min(bound), {call[0]},
                        [values, bound](const at::Tensor& gradient, Wanted) {
                          return Tensors{gradient * (values >= bound).logical_or(gradient < 0)};
                        })};
}

}  // namespace

std::vector<Operator> coding_operators() {
  return {
      {kErfc, 1, [](Call call) { return Tensors{call[0].erfc()}; }},
      {kLowerBound, 1, lower_bound},
      {kNoise, 2, add_noise},
  };
}

}  // namespace bitflock
