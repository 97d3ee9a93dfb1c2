#pragma once

#include "bitflock/base/settings.h"
#include "bitflock/fleet/tree_sum.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

/// The learning rate over a run: a linear warm-up, then a half cosine or a constant.
struct Schedule {
  double peak;
  std::int64_t steps;
  std::int64_t warmup_steps;
  bool cosine;

  static Schedule of(const Settings& settings, std::int64_t steps);
  /// Steps count from 0.
  [[nodiscard]] double rate(std::int64_t step) const;
};

struct OptimizerOptions {
  bool adamw = true;  // else SGD with Nesterov momentum
  double momentum = 0.9;
  double weight_decay = 0;

  static OptimizerOptions of(const Settings& settings);
};

class Optimizer {
 public:
  /// Updates `weights` in place; there is one for each of `trainable`.
  Optimizer(OptimizerOptions options, std::vector<Trainable> trainable, Tensors weights);

  /// Of some rows of one weight, or of all. `gradient` has the weight's layout. Steps count from 0.
  /// Threads may call this at once.
  void update(std::size_t index, const at::Tensor& gradient, std::int64_t number, double rate,
              std::optional<Share> rows = std::nullopt) const;

  /// All that it remembers between steps: its own tensors, in groups, by their weights' names.
  [[nodiscard]] std::map<std::string, NamedTensors> state() const;

 private:
  OptimizerOptions options_;
  std::vector<Trainable> trainable_;
  Tensors weights_;
  Tensors means_;
  Tensors powers_;  // undefined for SGD
  Tensors units_;
};

}  // namespace bitflock
