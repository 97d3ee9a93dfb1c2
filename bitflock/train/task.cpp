#include "bitflock/train/task.h"

namespace bitflock {

Stake stake_at(double decibels, const at::Tensor& values, const at::Tensor& exact) {
  // What the original itself leaves infinite says nothing.
  const at::Tensor is_void = exact.isfinite().logical_not();
  const auto power = exact.masked_fill(is_void, 0).square().sum(at::kDouble).item<double>();
  return {values.masked_fill(is_void, 0), power * std::pow(10, -decibels / 10)};
}

std::vector<Stake> Task::stakes(const Tensors& tensors, const Tensors& exact) const {
  constexpr double kDecibels = 22;
  std::vector<Stake> all;
  for (std::size_t i = 0; i < tensors.size(); ++i)
    all.push_back(stake_at(kDecibels, tensors[i].to(at::kFloat), exact[i].to(at::kFloat)));
  return all;
}

}  // namespace bitflock
