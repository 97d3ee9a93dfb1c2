// Operators that merge the elements along some axes.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

using Rows = const at::Tensor&;

at::Tensor sum(Rows values, const Ints& axes) { return values.sum(axes, true); }
at::Tensor mean(Rows values, const Ints& axes) {
  return (values.is_floating_point() ? values : values.to(at::kDouble)).mean(axes, true);
}
at::Tensor largest(Rows values, const Ints& axes) { return values.amax(axes, true); }
at::Tensor smallest(Rows values, const Ints& axes) { return values.amin(axes, true); }
at::Tensor magnitudes(Rows values, const Ints& axes) { return sum(values.abs(), axes); }
at::Tensor squares(Rows values, const Ints& axes) { return sum(values.square(), axes); }
at::Tensor length(Rows values, const Ints& axes) { return values.norm(2, axes, true); }
at::Tensor log_sum(Rows values, const Ints& axes) { return sum(values, axes).log(); }
at::Tensor log_sum_exp(Rows values, const Ints& axes) { return values.logsumexp(axes, true); }
at::Tensor product(Rows values, const Ints& axes) {
  at::Tensor result = values;
  for (const std::int64_t axis : axes) result = result.prod(axis, true);
  return result;
}

template <at::Tensor (*Merge)(Rows, const Ints&)>
Tensors reduce(Call call) {
  at::Tensor values = call[0];
  Ints axes = to_ints(call[1]);
  bool keep = call.node.integer("keepdims", 1) != 0;
  if (axes.empty() && (values.dim() == 0 || call.node.integer("noop_with_empty_axes", 0) != 0)) {
    values = values.unsqueeze(0);  // each element is merged with nothing
    axes = {0};
    keep = false;
  } else if (axes.empty()) {
    axes = counting(values.dim());
  }
  const at::Tensor merged = Merge(values, axes).to(values.scalar_type());
  return {keep ? merged : merged.squeeze(axes)};
}

// A GPU's own order of additions varies, so there the reach doubles with each of a few passes.
at::Tensor running_sums(const at::Tensor& values, std::int64_t axis) {
  if (values.is_cpu() || !values.is_floating_point())
    return values.cumsum(axis, values.scalar_type());
  at::Tensor sums = values.movedim(axis, -1);
  for (std::int64_t reach = 1; reach < sums.size(-1); reach *= 2)
    sums = sums + at::constant_pad_nd(sums, {reach, -reach});
  return sums.movedim(-1, axis);
}

Tensors cumulative_sum(Call call) {
  const auto axis = call[1].item<std::int64_t>();
  const bool reverse = call.node.integer("reverse", 0) != 0;
  const at::Tensor values = reverse ? call[0].flip(axis) : call[0];
  at::Tensor sums = running_sums(values, axis);
  if (call.node.integer("exclusive", 0) != 0) sums = sums - values;
  return {reverse ? sums.flip(axis) : sums};
}

}  // namespace

std::vector<Operator> reduction_operators() {
  return {
      {"CumSum", 2, cumulative_sum, kTakesNumbers},
      {"ReduceL1", 1, reduce<magnitudes>, kTakesNumbers},
      {"ReduceL2", 1, reduce<length>, kTakesNumbers},
      {"ReduceLogSum", 1, reduce<log_sum>, kTakesNumbers},
      {"ReduceLogSumExp", 1, reduce<log_sum_exp>, kTakesNumbers},
      {"ReduceMax", 1, reduce<largest>, kTakesNumbers | kInOpset11},
      {"ReduceMean", 1, reduce<mean>, kTakesNumbers | kInOpset11},
      {"ReduceMin", 1, reduce<smallest>, kTakesNumbers},
      {"ReduceProd", 1, reduce<product>, kTakesNumbers},
      {"ReduceSum", 1, reduce<sum>, kTakesNumbers | kInOpset11},
      {"ReduceSumSquare", 1, reduce<squares>, kTakesNumbers},
  };
}

}  // namespace bitflock
