#include "bitflock/train/optimizer.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <numbers>

#include "bitflock/exec/step.h"
#include "bitflock/kernels/parameters.h"

namespace bitflock {
namespace {

constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;

float single(double value) { return static_cast<float>(value); }

}  // namespace

Schedule Schedule::of(const Settings& settings, std::int64_t steps) {
  return {settings.real("train.lr"), steps,
          std::llround(settings.real("train.warmup") * static_cast<double>(steps)),
          settings.text("train.schedule") == "cosine"};
}

double Schedule::rate(std::int64_t step) const {
  if (step < warmup_steps)
    return peak * static_cast<double>(step + 1) / static_cast<double>(warmup_steps + 1);
  const double elapsed =
      static_cast<double>(step - warmup_steps) / static_cast<double>(steps - warmup_steps);
  return cosine ? peak * (1 + std::cos(std::numbers::pi * elapsed)) / 2 : peak;
}

OptimizerOptions OptimizerOptions::of(const Settings& settings) {
  return {settings.text("train.optimizer") == "adamw", settings.real("train.momentum"),
          settings.real("train.weight_decay")};
}

Optimizer::Optimizer(OptimizerOptions options, std::vector<Trainable> trainable, Tensors weights)
    : options_(options), trainable_(std::move(trainable)), weights_(std::move(weights)) {
  for (const at::Tensor& weight : weights_) {
    means_.push_back(at::zeros_like(weight));
    if (options_.adamw) powers_.push_back(at::zeros_like(weight));
  }
}

void Optimizer::step(const Tensors& gradients, std::int64_t number, double rate, Lanes& lanes) {
  lanes.for_each(std::ssize(weights_), [&](std::int64_t index) {
    if (number >= trainable_[index].steps) return;
    update(index, gradients[index], number, rate * trainable_[index].rate_factor);
  });
}

std::map<std::string, NamedTensors> Optimizer::state() const {
  std::map<std::string, NamedTensors> groups;
  for (std::size_t i = 0; i < trainable_.size(); ++i) {
    groups["means"][trainable_[i].name] = means_[i];
    if (options_.adamw) groups["powers"][trainable_[i].name] = powers_[i];
  }
  return groups;
}

void Optimizer::update(std::size_t index, const at::Tensor& gradient, std::int64_t number,
                       double rate) const {
  const Trainable& trainable = trainable_[index];
  const at::Tensor& weight = weights_[index];
  const double decay = trainable.decays ? options_.weight_decay : 0;
  const double mean_correction = 1 / (1 - std::pow(options_.momentum, number + 1));
  const double power_correction = 1 / (1 - std::pow(kBeta2, number + 1));
  const std::size_t row_size = weight.numel() / trainable.units.size();
  for (std::size_t row = 0; row < trainable.units.size(); ++row) {
    const auto part = [&](const at::Tensor& tensor) {
      return elements<float>(tensor).subspan(row * row_size, row_size);
    };
    const double unit = trainable.units[row];
    if (options_.adamw) {
      kernels::adamw(part(weight), part(gradient), part(means_[index]), part(powers_[index]),
                     {single(rate * unit * mean_correction), single(1 - rate * decay),
                      single(options_.momentum), single(kBeta2), single(power_correction),
                      single(kEpsilon / unit)});
    } else {
      kernels::sgd(
          part(weight), part(gradient), part(means_[index]),
          {single(rate * unit * unit), single(decay / (unit * unit)), single(options_.momentum)});
    }
  }
  if (trainable.floor.defined()) weight.clamp_(trainable.floor, trainable.ceiling);
}

}  // namespace bitflock
