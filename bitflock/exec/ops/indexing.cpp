// Operators that read or write the elements that another tensor names.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

std::int64_t axis_of(Call call) {
  return at::maybe_wrap_dim(call.node.integer("axis", 0), call[0].dim(), /*wrap_scalar=*/false);
}

at::Tensor indices_from_front(const at::Tensor& indices, const at::Tensor& values,
                              std::int64_t axis) {
  const at::Tensor given = indices.to(at::kLong);
  return at::where(given < 0, given + values.size(axis), given);
}

Tensors gather(Call call) {
  const std::int64_t axis = axis_of(call);
  Ints sizes = call[0].sizes().vec();
  sizes.insert(sizes.erase(sizes.begin() + axis), call[1].sizes().begin(), call[1].sizes().end());
  return {call[0]
              .index_select(axis, indices_from_front(call[1].reshape(-1), call[0], axis))
              .reshape(sizes)};
}

Tensors gather_elements(Call call) {
  return {call[0].gather(axis_of(call), indices_from_front(call[1], call[0], axis_of(call)))};
}

// The rows that GatherND or ScatterND names, once the axes that it indexes are flattened into one.
at::Tensor rows_named(Call call, std::int64_t batch_axes) {
  const at::Tensor& values = call.inputs[0];
  const at::TensorOptions options = values.options().dtype(at::kLong);
  at::Tensor rows = at::zeros({}, options);
  for (std::int64_t axis = 0; axis < batch_axes; ++axis) {
    Ints sizes(call[1].dim() - 1, 1);
    sizes.at(axis) = -1;
    rows = rows * values.size(axis) + at::arange(values.size(axis), options).reshape(sizes);
  }
  for (std::int64_t i = 0; i < call[1].size(-1); ++i)
    rows = rows * values.size(batch_axes + i) +
           indices_from_front(call[1].select(-1, i), values, batch_axes + i);
  return rows;
}

Tensors gather_nd(Call call) {
  const std::int64_t batch_axes = call.node.integer("batch_dims", 0);
  const at::Tensor rows = rows_named(call, batch_axes);
  const at::Tensor table = call[0].flatten(0, batch_axes + call[1].size(-1) - 1);
  Ints sizes = rows.sizes().vec();
  sizes.insert(sizes.end(), table.sizes().begin() + 1, table.sizes().end());
  return {table.index_select(0, rows.reshape(-1)).reshape(sizes)};
}

at::Tensor scattered(Call call, const at::Tensor& values, std::int64_t axis,
                     const at::Tensor& indices, const at::Tensor& updates) {
  static const std::map<std::string, const char*> merges = {
      {"add", "sum"}, {"max", "amax"}, {"min", "amin"}};
  const auto merge = call.node.attribute<std::string>("reduction", "none");
  if (merge == "none") return values.scatter(axis, indices, updates);

  // A GPU multiplies in whichever order its threads arrive.
  if (merge == "mul")
    return values.cpu()
        .scatter_reduce(axis, indices.cpu(), updates.cpu(), "prod")
        .to(values.device());
  TORCH_CHECK(merges.contains(merge), "its reduction '", merge, "' is unknown");
  return values.scatter_reduce(axis, indices, updates, merges.at(merge));
}

Tensors scatter_elements(Call call) {
  return {scattered(call, call[0], axis_of(call),
                    indices_from_front(call[1], call[0], axis_of(call)), call[2])};
}

Tensors scatter_nd(Call call) {
  const at::Tensor rows = rows_named(call, 0).reshape({-1, 1});
  const at::Tensor table = call[0].unsqueeze(-1).flatten(call[1].size(-1)).flatten(0, -2);
  const at::Tensor updates = call[2].reshape({rows.size(0), table.size(1)});
  return {scattered(call, table, 0, rows.expand_as(updates), updates).reshape_as(call[0])};
}

Tensors one_hot(Call call) {
  const auto depth = call[1].item<std::int64_t>();
  const at::Tensor given = call[0].to(at::kLong).unsqueeze(-1);
  const at::Tensor hot =
      at::where(given < 0, given + depth, given) == at::arange(depth, given.options());
  return {at::where(hot, call[2][1], call[2][0]).movedim(-1, call.node.integer("axis", -1))};
}

Tensors reverse_sequence(Call call) {
  const Ints axes = {call.node.integer("time_axis", 0), call.node.integer("batch_axis", 1)};
  const at::Tensor values = call[0].movedim(axes, {-1, -2});
  const at::Tensor times = at::arange(values.size(-1), call[1].options());
  const at::Tensor lengths = call[1].unsqueeze(1);
  const at::Tensor sources = at::where(times < lengths, lengths - 1 - times, times);
  return {values.gather(-1, sources.expand_as(values)).movedim({-1, -2}, axes)};
}

}  // namespace

std::vector<Operator> indexing_operators() {
  return {
      {"Gather", 2, gather, kMovesValues | kInOpset11},
      {"GatherElements", 2, gather_elements},
      {"GatherND", 2, gather_nd},
      {"OneHot", 3, one_hot},
      {"ReverseSequence", 2, reverse_sequence},
      {"ScatterElements", 3, scatter_elements},
      {"ScatterND", 3, scatter_nd},
  };
}

}  // namespace bitflock
