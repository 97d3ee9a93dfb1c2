#include "bitflock/tasks/dense/dense.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/upsample_linear1d.h>
#include <ATen/ops/zeros_like.h>

namespace bitflock {
namespace {

// Bilinear, as products: a GPU adds up the gradient of its own resizing in no fixed order.
at::Tensor enlarged(at::Tensor maps, Size size) {
  for (const auto& [axis, length] : {std::pair{3, size.width}, {2, size.height}}) {
    if (maps.size(axis) == length) continue;
    const at::Tensor blending =
        at::upsample_linear1d(at::eye(maps.size(axis)).unsqueeze(0), {length}, false)[0];
    maps = maps.movedim(axis, -1).matmul(to_device(blending, maps.device())).movedim(-1, axis);
  }
  return maps;
}

at::Tensor cross_entropy(const DenseHead& head, const at::Tensor& maps, const at::Tensor& labels) {
  constexpr double kLeast = 1e-12;
  at::Tensor scores = maps;
  if (head.channels == 1)
    scores = at::cat({head.probabilities ? 1 - maps : at::zeros_like(maps), maps}, 1);
  if (head.probabilities) scores = (scores.clamp_min(0) + kLeast).log();
  // As a product, since a GPU's gather has no fixed order either.
  at::Tensor chosen =
      (at::arange(head.class_count(), labels.options()).view({-1, 1, 1}) == labels).to(at::kFloat);
  if (!head.class_weights.empty())
    chosen = chosen *
             to_device(at::tensor(head.class_weights, at::kDouble).to(at::kFloat).view({-1, 1, 1}),
                       labels.device());
  return -(scores.contiguous().log_softmax(1) * chosen).sum();
}

}  // namespace

at::Tensor dense_loss(const DenseHead& head, const at::Tensor& output, const at::Tensor& targets) {
  const at::Tensor maps = enlarged(head.maps(output).to(at::kFloat), head.grid());
  if (has_classes(head.kind)) return cross_entropy(head, maps, targets);
  const at::Tensor errors = (maps - targets).masked_fill(targets < 0, 0);
  if (head.kind == MapKind::depth) return (errors / targets).abs().sum();
  return errors.square().sum() / head.channels;
}

}  // namespace bitflock
