#pragma once

#include "bitflock/tasks/handler.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {

/// What a task is recognised by.
struct Recognition {
  SourceModel& source;
  const Tensors& outputs;  // of its network, for its example
  Settings& settings;
  Fleet& fleet;
  bool takes_images;
  Names classes;         // in its metadata
  Names config_classes;  // in a file beside it
  /// The data, listed anew if maps are wanted. It is empty if there is none.
  std::function<const Listing&(bool with_maps)> listing;
  bool is_asked = false;  // the settings name this very task, so a misfit is an error
  bool is_wanted = true;  // else they name one that leaves the outputs unread

  /// Gives the model those names, if there are so many.
  void take_classes(std::int64_t count) const {
    if (std::ssize(classes) == count) source.classes = classes;
  }
};

/// A built-in model, while it is fitted to the data.
struct Building {
  Job& job;
  const Listing& listing;
  Fleet& fleet;
  const Architecture& architecture;
  ZooRequest request;
  Names classes;
  std::int64_t frames = 1;

  /// Fills the channels and the size from the first few images. `size_for` gets the first one's,
  /// and whether all have that.
  void fill_from_images(const Dataset& dataset, Size (*size_for)(Size, bool)) const;
};

/// All but `recognise` may be left out.
struct TaskRow {
  std::string_view name;
  /// Null unless the model is of this task.
  std::unique_ptr<TaskHandler> (*recognise)(const Recognition&);
  /// The labels to look for, if it shows before the model runs that it is of this task.
  std::optional<Sought> (*seeks)(const Graph&, const Job&, bool is_asked) = nullptr;
  /// Says what a built-in model must be like for the data.
  void (*describe_model)(Building&) = nullptr;
  /// For `train.head=new`, if that comes before recognition. Returns the new weights' names.
  Names (*replace_head)(Graph&, const Listing&, const Job&) = nullptr;
  /// For models that say what they are, and fix their own preprocessing. The graph is empty if a
  /// built-in model is yet to be built.
  std::optional<SourceModel> (*open)(Job&, const Graph&, Fleet&) = nullptr;

  std::string_view implied_by;  // a setting that only this task has
  Names scoring_settings;       // that a written model keeps too
  bool takes_two_frames = false;
  bool reads_outputs = true;        // else it has no labels and no metric in points
  bool is_self_supervised = false;  // it learns from its images alone, and has no float original
};

/// In the order in which they are tried. The last takes any model.
std::span<const TaskRow> all_tasks();

/// The one that the settings name, else the last.
const TaskRow& task_of(const Settings& settings);

/// Gives the model its handler, and fills `task`.
void recognise_task(Recognition seen);

}  // namespace bitflock
