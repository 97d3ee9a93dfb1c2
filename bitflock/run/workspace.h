#pragma once

#include <memory>
#include <optional>

#include "bitflock/run/data_choice.h"
#include "bitflock/run/model_file.h"

namespace bitflock {

/// A job's model and data, read, checked against each other, and ready to use.
struct Workspace {
  Job job;  // with the settings that derive from them filled
  Subject subject;
  std::int64_t size_bytes = 0;
  Names new_weights;  // those of a new head
  DataChoice data;
  std::unique_ptr<Task> task;
  std::optional<Model> teacher;  // from train.teacher

  /// `trains` is false for a command that only scores.
  static Workspace open(Job job, bool trains, Fleet& fleet, Progress& progress);

  [[nodiscard]] PlainSlices slices(Samples samples) const {
    return {std::move(samples), subject.how, job.settings.integer("train.slice")};
  }
};

}  // namespace bitflock
