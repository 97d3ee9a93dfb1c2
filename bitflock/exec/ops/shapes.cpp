// Operators that make, move or select elements without computing on them.

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include <ATen/ops/ones_like.h>
#include "bitflock/device/gpu.h"
#include "bitflock/exec/autograd.h"
#include "bitflock/exec/operators.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/limits.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

std::int64_t from_front(std::int64_t index, std::int64_t size) {
  return index < 0 ? index + size : index;
}

Tensors constant(Call call) {
  const Node& node = call.node;
  const auto has = [&](const char* key) { return node.attributes.contains(key); };
  if (has("value_int")) return {at::tensor(node.attribute<std::int64_t>("value_int")).squeeze()};
  if (has("value_ints")) return {int_tensor(node.attribute<Ints>("value_ints"))};
  if (has("value_float")) return {at::tensor(node.attribute<float>("value_float")).squeeze()};
  if (has("value_floats")) return {at::tensor(node.attribute<std::vector<float>>("value_floats"))};
  return {node.attribute<at::Tensor>("value")};
}

Tensors constant_of_shape(Call call) {
  const auto value = call.node.attribute<at::Tensor>("value", at::zeros({1}));
  return {value.reshape({}).expand(to_ints(call[0])).contiguous()};
}

Tensors shape(Call call) {
  const std::int64_t rank = call[0].dim();
  return {int_tensor(call[0].sizes().vec())
              .slice(0, call.node.integer("start", 0), call.node.integer("end", rank))};
}

Tensors reshape(Call call) {
  Ints sizes = to_ints(call[1]);
  const bool is_activation = call[0].is_floating_point() || call[0].scalar_type() == at::kByte;
  if (call.baked_batch > 0 && is_activation && !sizes.empty() && sizes[0] == call.baked_batch &&
      call[0].dim() > 0) {
    sizes[0] = call[0].size(0);
  }
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0 && call.node.integer("allowzero", 0) == 0) {
      sizes[axis] = call[0].size(static_cast<std::int64_t>(axis));
    }
  }
  return {call[0].reshape(sizes)};
}

Tensors flatten(Call call) {
  const at::IntArrayRef sizes = call[0].sizes();
  const std::int64_t axis = from_front(call.node.integer("axis", 1), call[0].dim());
  return {call[0].reshape(
      {c10::multiply_integers(sizes.slice(0, axis)), c10::multiply_integers(sizes.slice(axis))})};
}

Tensors squeeze(Call call) {
  const Ints axes = to_ints(call[1]);
  return {axes.empty() ? call[0].squeeze() : call[0].squeeze(axes)};
}

Tensors unsqueeze(Call call) {
  Ints axes = to_ints(call[1]);
  const std::int64_t rank = call[0].dim() + std::ssize(axes);
  for (std::int64_t& axis : axes) axis = from_front(axis, rank);
  std::ranges::sort(axes);
  at::Tensor result = call[0];
  for (const std::int64_t axis : axes) result = result.unsqueeze(axis);
  return {result};
}

Tensors transpose(Call call) {
  Ints reversed = counting(call[0].dim());
  std::ranges::reverse(reversed);
  return {call[0].permute(call.node.attribute<Ints>("perm", reversed))};
}

Tensors concat(Call call) {
  return {at::cat(at::TensorList(call.inputs.data(), call.inputs.size()),
                  call.node.attribute<std::int64_t>("axis"))};
}

// LibTorch's own slice gives its gradient channels first, which slows all that it then meets.
at::Tensor sliced(const at::Tensor& tensor, std::int64_t axis, std::int64_t start, std::int64_t end,
                  std::int64_t step) {
  const auto backward = [=, sizes = tensor.sizes().vec(), layout = tensor.suggest_memory_format()](
                            const at::Tensor& gradient, Wanted) {
    const at::Tensor whole = at::empty(sizes, gradient.options(), layout).zero_();
    whole.slice(axis, start, end, step).copy_(gradient);
    return Tensors{whole};
  };
  return with_backward(tensor.detach().slice(axis, start, end, step), {tensor}, backward);
}

Tensors slice(Call call) {
  const Ints starts = to_ints(call[1]);
  const Ints ends = to_ints(call[2]);
  const Ints axes = call[3].defined() ? to_ints(call[3]) : counting(starts.size());
  const Ints steps = call[4].defined() ? to_ints(call[4]) : Ints(starts.size(), 1);
  at::Tensor result = call[0];
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const std::int64_t axis = axes.at(i);
    if (steps.at(i) > 0) {
      result = sliced(result, axis, starts[i], ends.at(i), steps[i]);
      continue;
    }
    const std::int64_t last = result.size(axis) - 1;
    const std::int64_t start =
        std::max<std::int64_t>(0, std::min(from_front(starts[i], last + 1), last));
    const std::int64_t end = std::clamp<std::int64_t>(from_front(ends.at(i), last + 1), -1, last);
    result = result.flip(axis).slice(axis, last - start, last - end, -steps[i]);
  }
  return {result};
}

// For each position of a padded axis, the position in the input that it repeats.
at::Tensor repeated_positions(const std::string& mode, std::int64_t size, std::int64_t before,
                              std::int64_t after) {
  const at::Tensor positions = at::arange(-before, size + after, at::kLong);
  if (mode == "edge" || size == 1) return positions.clamp(0, size - 1);
  if (mode == "wrap") return positions.remainder(size);
  TORCH_CHECK(mode == "reflect", "its mode '", mode, "' is unknown");
  return (size - 1) - (positions.remainder(2 * (size - 1)) - (size - 1)).abs();
}

Tensors pad(Call call) {
  const std::int64_t rank = call[0].dim();
  const Ints pads = to_ints(call[1]);
  const Ints axes = call[3].defined() ? to_ints(call[3]) : counting(rank);
  TORCH_CHECK(pads.size() == 2 * axes.size(), "it needs two pads for each axis");
  const auto mode = call.node.attribute<std::string>("mode", "constant");
  at::Tensor result = call[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t axis = at::maybe_wrap_dim(axes[i], rank, /*wrap_scalar=*/false);
    const std::int64_t before = pads[i];
    const std::int64_t after = pads[i + axes.size()];
    if (before == 0 && after == 0) continue;
    // A negative pad crops: after a constant is added, but before values are repeated.
    const auto cropped = [&](const at::Tensor& tensor) {
      if (before >= 0 && after >= 0) return tensor;
      return sliced(tensor, axis, -std::min<std::int64_t>(before, 0),
                    tensor.size(axis) + std::min<std::int64_t>(after, 0), 1);
    };
    Ints last_axis_first(2 * (rank - 1 - axis), 0);
    const std::int64_t in_front = last_axis_first.emplace_back(std::max<std::int64_t>(before, 0));
    const std::int64_t behind = last_axis_first.emplace_back(std::max<std::int64_t>(after, 0));
    if (mode == "constant") {
      result = cropped(
          at::constant_pad_nd(result, last_axis_first, call[2].defined() ? call[2].item() : 0));
    } else {
      result = cropped(result);
      const at::Tensor positions = repeated_positions(mode, result.size(axis), in_front, behind);
      result = result.index_select(axis, to_device(positions, result.device()));
    }
  }
  return {result};
}

Tensors center_crop_pad(Call call) {
  const Ints sizes = to_ints(call[1]);
  const auto axes = call.node.attribute<Ints>("axes", counting(sizes.size()));
  at::Tensor result = call[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t more = sizes.at(i) - result.size(axes[i]);
    result = at::constant_pad_nd(result.movedim(axes[i], -1), {more / 2, more - more / 2})
                 .movedim(-1, axes[i]);
  }
  return {result};
}

Tensors eye_like(Call call) {
  const std::int64_t diagonal = call.node.integer("k", 0);
  const std::int64_t type = call.node.integer("dtype", onnx_type_of(call[0].scalar_type()));
  return {at::ones_like(call[0], scalar_type_from_onnx(type)).triu(diagonal).tril(diagonal)};
}

Tensors split(Call call) {
  const std::int64_t axis = call.node.integer("axis", 0);
  const std::int64_t length = call[0].size(axis);
  const std::int64_t count = call.node.integer("num_outputs", std::ssize(call.node.outputs));
  TORCH_CHECK(count > 0, "it has no outputs");
  TORCH_CHECK(count <= kMostNodes, "it has more outputs than the limit of ", kMostNodes);
  Tensors parts;
  std::int64_t start = 0;
  for (const std::int64_t size :
       call[1].defined() ? to_ints(call[1]) : Ints(count, (length + count - 1) / count)) {
    parts.push_back(sliced(call[0], axis, start, start + size, 1));
    start += size;
  }
  return parts;
}

Tensors expand(Call call) {
  return {call[0].expand(at::infer_size(call[0].sizes(), to_ints(call[1])))};
}

Tensors range(Call call) {
  const double steps = (call[1].item<double>() - call[0].item<double>()) / call[2].item<double>();
  const auto count = static_cast<std::int64_t>(std::max(0.0, std::ceil(steps)));
  const at::Tensor start = call[0].cpu();
  return {start + at::arange(count, start.options()) * call[2].cpu()};
}

Tensors triangle(Call call) {
  const std::int64_t diagonal = call[1].defined() ? call[1].item<std::int64_t>() : 0;
  return {call.node.integer("upper", 1) != 0 ? call[0].triu(diagonal) : call[0].tril(diagonal)};
}

Tensors depth_to_space(Call call) {
  const auto block = call.node.attribute<std::int64_t>("blocksize");
  const bool depth_first = call.node.attribute<std::string>("mode", "DCR") == "DCR";
  const at::Tensor blocks =
      depth_first ? call[0].unflatten(1, {block, block, -1}).permute({0, 3, 4, 1, 5, 2})
                  : call[0].unflatten(1, {-1, block, block}).permute({0, 1, 4, 2, 5, 3});
  return {blocks.flatten(4).flatten(2, 3)};
}

Tensors space_to_depth(Call call) {
  const auto block = call.node.attribute<std::int64_t>("blocksize");
  const bool depth_first = call.node.attribute<std::string>("mode", "DCR") == "DCR";
  const at::Tensor blocks = call[0].unflatten(3, {-1, block}).unflatten(2, {-1, block});
  return {
      blocks.permute(depth_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}).flatten(1, 3)};
}

Tensors identity(Call call) { return {call[0]}; }

}  // namespace

std::vector<Operator> shape_operators() {
  return {
      {"CenterCropPad", 2, center_crop_pad, kTakesNumbers},
      {"Concat", 1, concat, kJoinsBfloat16 | kInOpset11},
      {"Constant", 0, constant},
      {"ConstantOfShape", 1, constant_of_shape, kOnHost | kInOpset11},
      {"DepthToSpace", 1, depth_to_space, kMovesValues | kInOpset11},
      {"Dropout", 1, identity, kTakesNumbers},
      {"Expand", 2, expand, kMovesValues | kTakesNumbers},
      {"EyeLike", 1, eye_like},
      {"Flatten", 1, flatten, kMovesValues | kReshapes | kRelays | kInOpset11},
      {"Identity", 1, identity,
       kUnary | kHomogeneous | kMovesValues | kReshapes | kRelays | kInOpset11},
      {"Pad", 2, pad, kTakesNumbers | kInOpset11},
      {"Range", 3, range, kOnHost},
      {"Reshape", 2, reshape, kMovesValues | kReshapes | kRelays | kTakesNumbers | kInOpset11},
      {"Shape", 1, shape, kGivesIntegers | kReadsOnlyShape | kOnHost | kInOpset11},
      {"Size", 1, [](Call call) { return Tensors{at::tensor(call[0].numel()).squeeze()}; },
       kGivesIntegers | kReadsOnlyShape | kOnHost},
      {"Slice", 3, slice, kMovesValues | kTakesNumbers | kTakesBfloat16 | kInOpset11},
      {"SpaceToDepth", 1, space_to_depth, kMovesValues},
      {"Split", 1, split, kMovesValues | kTakesNumbers | kTakesBfloat16 | kInOpset11, kAnyNumber},
      {"Squeeze", 1, squeeze, kMovesValues | kReshapes | kRelays | kTakesNumbers | kInOpset11},
      {"Tile", 2, [](Call call) { return Tensors{call[0].repeat(to_ints(call[1]))}; },
       kMovesValues | kTakesNumbers},
      {"Transpose", 1, transpose, kMovesValues | kRelays | kInOpset11},
      {"Trilu", 1, triangle, kTakesNumbers},
      {"Unsqueeze", 2, unsqueeze, kMovesValues | kReshapes | kRelays | kTakesNumbers | kInOpset11},
  };
}

}  // namespace bitflock
