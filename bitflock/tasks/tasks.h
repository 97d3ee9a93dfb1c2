#pragma once

#include <memory>
#include <optional>

#include "bitflock/base/random.h"
#include "bitflock/tasks/dense/dense_head.h"
#include "bitflock/tasks/detect/suppression.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// One score for each class, or one for the second of two. `classes` may be empty if their names
/// are unknown.
std::unique_ptr<Task> classify_task(Names classes, const Graph& graph);

/// Boxes and their classes. `classes` may be empty.
std::unique_ptr<Task> detect_task(Head head, Names classes, Thresholds thresholds);

/// Values for each pixel, from one head for each output.
std::unique_ptr<Task> dense_task(std::vector<DenseHead> heads);

/// Bits for each pixel, and so much of the distortion: by MS-SSIM, or else by the squared error.
std::unique_ptr<Task> codec_task(double lambda, bool by_ssim);

/// Any model, without labels: all that counts is staying close to the float model's outputs.
/// One that `picks` ends in NMS or TopK.
std::unique_ptr<Task> distill_task(bool picks = false);

/// The number of classes, if these outputs of one image are a classifier's.
std::optional<std::int64_t> class_count(const Tensors& outputs);

/// Whether they are one number, which may or may not choose between two classes.
bool is_one_value(const Tensors& outputs);

/// Gives a classifier's last layer fresh weights for `classes` classes, and returns their names.
Names replace_head(Graph& graph, std::int64_t classes, Key key);

}  // namespace bitflock
