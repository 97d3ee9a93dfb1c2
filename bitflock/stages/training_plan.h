#pragma once

#include "bitflock/stages/context.h"

namespace bitflock {

/// Samples to measure the statistics of batch normalization on.
inline constexpr std::int64_t kMeasuredImages = 128;

/// Holds out the images that training is rated on, and fills the `train.*` settings: from the
/// preset, else from the task.
void resolve_training(StageContext& context, const TrainingPreset& preset);

/// From a trained graph to the stage's result.
using Settle = std::function<Graph(const Graph&)>;

/// A training that lacks only its student, and what trains in that.
Training plan_training(const StageContext& context, const TrainingPreset& preset,
                       const Model& teacher, const Settle& settle = {});

/// With the precision that training may use. Scores and ranges are always taken in float32.
Runtime for_training(Runtime runtime, const Settings& settings);

/// Training in float, with live batch normalization.
class FloatTrainer {
 public:
  /// Throws if `train.freeze` does not fit the stage's input.
  explicit FloatTrainer(const StageContext& context);

  /// Gives the training its student, and lets `adjust` change what trains in that.
  Graph train(const Model& model, Training training, Journal& journal,
              void (*adjust)(Training&) = nullptr) const;
  /// Fine-tunes a compressed graph, but keeps it as it was if that leads away from the `exact`
  /// model.
  Graph recover(const Graph& graph, const Model& exact, const Training& training,
                Journal& journal) const;

  FrozenLayers frozen;
  Runtime runtime;
  bool restores_batch_norm;

 private:
  const StageContext& context_;
};

}  // namespace bitflock
