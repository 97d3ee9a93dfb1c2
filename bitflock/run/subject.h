#pragma once

#include <memory>
#include <optional>

#include "bitflock/fleet/fleet.h"
#include "bitflock/tasks/dense/dense_head.h"
#include "bitflock/tasks/detect/head.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// The model that a command works on, with all that it takes to show it images.
struct Subject {
  Model model;
  Preprocessing how{};                      // of images
  Tensors example;                          // one sample, as a slice holds it
  std::optional<std::int64_t> class_count;  // if it is a classifier
  std::optional<Head> head;                 // if the task is detect
  std::vector<DenseHead> maps;              // if it is dense: one for each output
  Names classes;                            // empty if their names are unknown

  /// Fills the settings that derive from the model, and tries it on an image, or on the first
  /// of the `arrays`. If it gives maps, `find_targets` is asked for the roles of the data's.
  static Subject open(Graph graph, Settings& settings, Fleet& fleet,
                      const ArraySamples* arrays = nullptr,
                      const std::function<Names()>& find_targets = {});

  /// Another graph, such as a teacher, that must take and give the same as this one.
  [[nodiscard]] Model counterpart(Graph graph, const std::string& name, Fleet& fleet) const;

  /// A detector's samples cut into its tiles; others as they are.
  [[nodiscard]] Samples views_of(const Samples& samples, const Settings& settings) const;

  [[nodiscard]] std::unique_ptr<Task> task(const Settings& settings) const;
};

/// How graphs run with these settings. It fills those that derive from worker 0's machine.
Runtime runtime_for(Settings& settings, Fleet& fleet);

}  // namespace bitflock
