#pragma once

#include <memory>
#include <optional>

#include "bitflock/data/normalization.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/run/stated_preprocessing.h"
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
  Basis basis;                    // without one, the normalization in `how` is only a stand-in
  bool has_stated_order = false;  // of the channels
  bool gives_one_value = false;

  /// Fills the settings that derive from the model, and tries it on an image, or on the first
  /// of the `arrays`. If it gives maps, `find_targets` is asked for the roles of the data's.
  static Subject open(Graph graph, Settings& settings, Fleet& fleet,
                      const ArraySamples* arrays = nullptr,
                      const std::function<Names()>& find_targets = {},
                      const ExporterConfig& config = {});

  void adopt(const Normalization& normalization, Basis reason, Settings& settings);
  /// The preprocessing and its basis, in a line.
  [[nodiscard]] std::string input_text(const Settings& settings) const;
  /// Of one sample.
  [[nodiscard]] std::int64_t pixels() const;
  /// The most that guessing scores on so many images.
  [[nodiscard]] double chance(std::int64_t images) const;

  /// Another graph, such as a teacher, that must take and give the same as this one.
  [[nodiscard]] Model counterpart(Graph graph, const std::string& name, Fleet& fleet) const;

  /// A detector's samples cut into its tiles; others as they are.
  [[nodiscard]] Samples views_of(const Samples& samples, const Settings& settings) const;

  [[nodiscard]] std::unique_ptr<Task> task(const Settings& settings) const;
};

/// How graphs run with these settings. It fills those that derive from worker 0's machine.
Runtime runtime_for(Settings& settings, Fleet& fleet);

}  // namespace bitflock
