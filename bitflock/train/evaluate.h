#pragma once

#include <optional>
#include <vector>

#include "bitflock/fleet/fleet.h"
#include "bitflock/train/task.h"

namespace bitflock {

struct Scores {
  std::vector<Metrics> models;
  Metrics reference;
};

/// Scores the models in one pass over the samples. With a float `reference`, that is scored too,
/// and the others are compared with it.
Scores evaluate(const std::vector<Model>& models, const std::optional<Model>& reference,
                const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress);

}  // namespace bitflock
