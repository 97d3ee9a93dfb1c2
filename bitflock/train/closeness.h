#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/train/task.h"

// How near a model is to another, and whether it works at all. Neither needs labels.

namespace bitflock {

struct Closeness {
  /// The points of the task's metric that are lost where the original's predictions are the truth.
  /// Nothing if the task has no metric, or if the original predicts nothing.
  std::optional<double> drop;
  double sqnr = 0;  // of the worst of the task's `parts`, in dB
  double loss = 0;  // with the original as its teacher
  std::int64_t samples = 0;
  double excess = 0;  // the error in the task's `stakes`, over what they allow

  /// Such as "it scores 95.8 against the float model's predictions, at 23.1 dB".
  [[nodiscard]] std::string text() const;
};

Closeness compare(const Model& model, const Model& original, const Task& task,
                  const PlainSlices& slices, Fleet& fleet);

/// What a model's outputs are like over some samples.
struct Vitals {
  double size = 0;               // their root mean square; not finite if one of them is not
  bool varies = false;           // between the samples
  bool gives_one_class = false;  // to samples of several
  std::optional<double> score;   // by the labels
};

Vitals vitals_of(const Model& model, const Task& task, const PlainSlices& slices, Fleet& fleet);

}  // namespace bitflock
