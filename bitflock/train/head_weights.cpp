#include "bitflock/train/head_weights.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <span>

namespace bitflock {

HeadWeights::HeadWeights(std::vector<double> given, bool adapted)
    : given_(std::move(given)),
      adapted_(adapted),
      recent_(at::zeros({std::ssize(given_)}, at::kDouble)) {}

at::Tensor HeadWeights::factors(const std::vector<double>& known) const {
  // A head that has been learnt must not drown the others.
  constexpr double kMostChange = 10;
  const std::span<const double> recent(recent_.const_data_ptr<double>(), given_.size());
  double logarithms = 0;
  double seen = 0;
  for (const double loss : recent) {
    logarithms += loss > 0 ? std::log(loss) : 0;
    seen += loss > 0 ? 1 : 0;
  }
  std::vector<float> all;
  for (std::size_t head = 0; head < given_.size(); ++head) {
    const double change = recent[head] > 0 ? std::exp(logarithms / seen) / recent[head] : 1;
    all.push_back(
        static_cast<float>(given_[head] * std::clamp(change, 1 / kMostChange, kMostChange) /
                           std::max(1.0, known[head])));
  }
  return at::tensor(all);
}

void HeadWeights::update(const at::Tensor& sums, const std::vector<double>& known) {
  constexpr double kMomentum = 0.05;
  if (!adapted_) return;
  const at::Tensor here = sums.cpu();
  for (std::size_t head = 0; head < given_.size(); ++head) {
    if (known[head] == 0) continue;
    const double loss = here.const_data_ptr<float>()[head] / known[head];
    double& recent = recent_.data_ptr<double>()[head];
    recent = recent > 0 ? std::lerp(recent, loss, kMomentum) : loss;
  }
}

}  // namespace bitflock
