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
  /// Whether the model's outputs are taken to be in the order of the data's names, on no evidence.
  bool guesses_class_order = false;

  /// `trains` is false where nothing is learnt from the images. An `earlier` stage's result takes
  /// the place of the job's model.
  static Workspace open(Job job, bool trains, Inputs& inputs, Progress& progress,
                        const std::optional<ModelFile>& earlier = std::nullopt);

  /// The model's metrics, as `bitflock eval` gives them.
  [[nodiscard]] Metrics score(const Model& model, const std::optional<Model>& original,
                              Fleet& fleet, Progress& progress) const;
  void require_images_to_score() const;

  [[nodiscard]] PlainSlices slices(const Samples& samples) const {
    return {subject.views_of(samples, job.settings), subject.how,
            job.settings.integer("train.slice")};
  }
};

/// For `predict`, which has no labels to try a normalization on.
Subject open_without_data(const Job& job, Graph graph, Settings& settings, Fleet& fleet,
                          Progress& progress);

}  // namespace bitflock
