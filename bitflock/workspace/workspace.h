#pragma once

#include "bitflock/tasks/handler.h"
#include "bitflock/workspace/data_choice.h"

namespace bitflock {

/// A job's model and data, read, checked against each other, and ready to use.
struct Workspace {
  Job job;  // with the settings that derive from them filled
  SourceModel source;
  std::int64_t size_bytes = 0;
  DataChoice data;
  std::unique_ptr<Task> task;
  std::optional<Model> teacher;  // from train.teacher

  /// Resolves the settings in four numbered steps, each of which fills only what the ones before
  /// have left open. An `earlier` stage's result takes the place of the job's model.
  static Workspace open(Job request, Inputs& inputs, Progress& progress,
                        const std::optional<ModelFile>& earlier = std::nullopt);

  [[nodiscard]] const TaskHandler& handler() const { return *source.handler; }
  [[nodiscard]] PlainSlices slices(const Samples& samples) const {
    return {handler().views_of(samples, job.settings), source.how,
            job.settings.integer("train.slice")};
  }
  /// So many of the training samples, or of those to score if there are none.
  [[nodiscard]] PlainSlices drawn_slices(std::int64_t count) const;

  void require_images_to_score() const;
  /// For `handler().score`, which gives a model's metrics as `bitflock eval` does.
  [[nodiscard]] ScoreRequest scoring(const Model& model, const std::optional<Model>& original,
                                     Fleet& fleet, Progress& progress) const {
    return {model, original, *task, slices(data.scoring), fleet, progress};
  }
};

/// For `predict`, which has no labels to try a normalization on.
SourceModel open_without_data(Job& job, const Graph& graph, Fleet& fleet, Progress& progress);

}  // namespace bitflock
