#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/train/task.h"

namespace bitflock {

struct Scores {
  std::vector<Metrics> models;
  Metrics reference;
  /// The standard error of each metric's change from the baseline to the first model.
  Metrics sampling_errors;
};

/// Scores the models in one pass over the samples. With a float `reference`, that is scored too,
/// and the others are compared with it. The `baseline` counts the models, and then the reference.
Scores evaluate(const std::vector<Model>& models, const std::optional<Model>& reference,
                const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress,
                std::optional<std::size_t> baseline = std::nullopt);

/// From a slice's inputs to a network's outputs.
using Forward = std::function<Tensors(const Tensors& inputs)>;

/// The same for one model that something other than our executor runs.
Metrics evaluate_forward(const Forward& forward, const std::optional<Model>& reference,
                         const Task& task, const PlainSlices& slices, Fleet& fleet,
                         Progress& progress);

}  // namespace bitflock
