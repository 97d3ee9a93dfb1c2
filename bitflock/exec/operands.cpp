#include "bitflock/exec/operands.h"

#include <algorithm>

#include "bitflock/device/gpu.h"

namespace bitflock {

std::size_t computed_inputs(const Node& node) {
  if (node.op == kLiveBatchNorm) return 5;
  if (node.op.starts_with("Reduce") ||
      node.is_any_of({"CastLike", "Clip", "CumSum", "Dropout", "Expand", "Pad", "Reshape", "Resize",
                      "Slice", "Split", "SplitToSequence", "Squeeze", "Tile", "TopK", "Trilu",
                      "Unsqueeze"})) {
    return 1;
  }
  const bool computes_on_none =
      node.op.starts_with("Sequence") ||
      node.is_any_of({"ConcatFromSequence", "ConstantOfShape", "If", "Loop", "NonMaxSuppression",
                      "Range", "Shape", "Size"});
  return computes_on_none ? 0 : SIZE_MAX;
}

Tensors on_one_device(std::span<const at::Tensor> tensors, std::size_t count) {
  Tensors all(tensors.begin(), tensors.end());
  const auto moved = std::span(all).first(std::min(count, all.size()));
  const auto on_gpu = std::ranges::find_if(
      moved, [](const at::Tensor& tensor) { return tensor.defined() && !tensor.is_cpu(); });
  if (on_gpu == moved.end()) return all;
  for (at::Tensor& tensor : moved) tensor = to_device(tensor, on_gpu->device());
  return all;
}

}  // namespace bitflock
