#pragma once

#include "bitflock/base/job.h"
#include "bitflock/base/json.h"
#include "bitflock/data/dataset.h"
#include "bitflock/tasks/source_model.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// One score for each class, or one for the second of two.
std::unique_ptr<Task> classify_task(const Graph& graph);

/// From a slice's outputs to each image's likeliest classes. `classes` may be empty.
using ClassReader = std::function<Json(const Tensors&)>;
ClassReader class_reader(const Graph& graph, const Names& classes);

/// Gives the last layer fresh weights for `classes` classes, and returns their names.
Names replace_last_layer(Graph& graph, std::int64_t classes, Key key);

/// Refuses a dataset whose classes are not the model's, or were not read. A model that has no names
/// for its outputs gets the data's.
void fit_classes(SourceModel& source, const Dataset& dataset, const Job& job);

}  // namespace bitflock
