#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace bitflock {

/// How the losses of several heads add up to one.
class HeadWeights {
 public:
  /// If `adapted`, each head counts in inverse proportion to its recent loss, as well as by its
  /// `given` weight.
  HeadWeights(std::vector<double> given, bool adapted);

  /// What to multiply each head's sum by, if the batch has so many `known` pixels for it.
  [[nodiscard]] at::Tensor factors(const std::vector<double>& known) const;
  /// From the batch's sums. A head without any known pixel keeps its weight.
  void update(const at::Tensor& sums, const std::vector<double>& known);
  /// The running means of the heads' losses, which a checkpoint keeps; 0 before the first.
  [[nodiscard]] const at::Tensor& state() const { return recent_; }

 private:
  std::vector<double> given_;
  bool adapted_;
  at::Tensor recent_;
};

}  // namespace bitflock
