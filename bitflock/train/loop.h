#pragma once

#include <functional>
#include <optional>

#include "bitflock/fleet/fleet.h"
#include "bitflock/train/batches.h"
#include "bitflock/train/optimizer.h"
#include "bitflock/train/task.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

struct StepRecord {
  std::int64_t step;  // counted from 1
  double epoch;
  double loss;
  double rate;
};

/// Everything that decides the result of training. Float training and QAT differ only in this.
struct Training {
  Model student;
  std::vector<Trainable> trainable;
  std::optional<Model> teacher;  // exactly if teacher_share is not 0
  double teacher_share = 0;
  TrainingBatches batches;
  OptimizerOptions optimizer;
  Schedule schedule;
  bool fresh_statistics = false;  // batch normalization has seen no image yet
  /// If set, it rates the graph at fixed steps, and the best one is kept. Higher is better.
  std::function<double(const Graph&)> judge;
};

struct Trained {
  Graph graph;
  /// By this worker's clock, so it must not decide anything.
  double images_per_second;
};

/// The one training loop. `log` is called on every worker, after each step.
Trained train(const Training& training, const Task& task, Fleet& fleet, Progress& progress,
              const std::function<void(const StepRecord&)>& log);

}  // namespace bitflock
