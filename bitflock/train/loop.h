#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/train/batches.h"
#include "bitflock/train/checkpoint.h"
#include "bitflock/train/features.h"
#include "bitflock/train/optimizer.h"
#include "bitflock/train/task.h"

namespace bitflock {

struct StepRecord {
  std::int64_t step;  // counted from 1
  std::int64_t steps;
  double epoch;
  double loss;
  double rate;
  std::int64_t images;
  double seconds;   // by this worker's clock, so it must not decide anything
  Metrics figures;  // the parts of the loss, and the scores from before the step if any were taken
};

/// What the ratings of a judge decide. Patience counts ratings without a new best.
struct Judging {
  std::int64_t every = 0;  // steps; else eight times in all
  bool keeps_best = false;
  std::int64_t cut_patience = INT64_MAX;   // after which the rate falls to a tenth
  std::int64_t stop_patience = INT64_MAX;  // after which training ends
};

/// Everything that decides the result of training. Float training and QAT differ only in this.
struct Training {
  Model student;
  std::vector<Trainable> trainable;
  std::optional<Model> teacher;  // exactly if teacher_share is not 0
  double teacher_share = 0;
  double layerwise = 0;  // the weight of the `Features` in the teacher's loss
  KeptChannels kept;     // of those, where the student is narrower
  double average = 0;    // the decay of a moving average of the weights, which is then the result
  std::vector<double> head_weights;  // if the label loss has several sums, as in `HeadWeights`
  bool adapts_heads = false;
  TrainingBatches batches;
  OptimizerOptions optimizer;
  Schedule schedule;
  bool fresh_statistics = false;        // batch normalization has seen no image yet
  std::int64_t norm_steps = INT64_MAX;  // after which one with a switch keeps its statistics
  double clip = 0;                      // the longest gradient, unless it is 0
  /// If set, it rates the graph at fixed steps. Higher is better.
  std::function<double(const Graph&)> judge;
  Judging judging;
  /// If set, it scores the graph for the log, every so many steps. That decides nothing.
  std::function<Metrics(const Graph&)> watch;
  std::int64_t watch_every = 1;
};

/// The run has ended in a model that is of no use, and would do so again from any checkpoint.
class NoGoodResult : public RunError {
 public:
  using RunError::RunError;
};

class Diverged : public NoGoodResult {
 public:
  explicit Diverged(std::string_view symptom) : NoGoodResult("{}; lower train.lr", symptom) {}
};

/// Where training leaves its trace. All workers make the same calls.
class Journal {
 public:
  virtual ~Journal() = default;
  virtual void log(const StepRecord& record) = 0;
  /// Whether to save after so many steps.
  [[nodiscard]] virtual bool checkpoint_due(std::int64_t step) const = 0;
  virtual void save_training(State state) = 0;
  /// What was saved last, if this training is being resumed. It is handed over only once.
  virtual State take_saved_training() = 0;
};

/// The one training loop. It goes on from the journal's saved state, and saves before it returns
/// or is stopped.
Graph train(const Training& training, const Task& task, Fleet& fleet, Progress& progress,
            Journal& journal);

}  // namespace bitflock
