#pragma once

#include "bitflock/tasks/prediction_folder.h"

namespace bitflock {

/// Writes raw outputs as .npy files, under names that are safe and that differ.
class ArrayWriter {
 public:
  /// For each of the `inputs`, whose stems go in front of the names if they are `named`.
  ArrayWriter(const Names& inputs, bool named, const Graph& graph, PredictionFolder& out);

  /// Those of the next input. Returns a line for each file.
  std::string write(const Names& arrays);

 private:
  PredictionFolder& out_;
  Names names_;
  std::size_t next_ = 0;
};

}  // namespace bitflock
