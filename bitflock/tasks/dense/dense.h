#pragma once

#include "bitflock/tasks/dense/dense_head.h"
#include "bitflock/tasks/table.h"

namespace bitflock {

/// Values for each pixel, from one head for each output.
std::unique_ptr<Task> dense_task(std::vector<DenseHead> heads);

/// Gives a built-in model the heads that the data has targets for. It fills `dense.heads`.
void describe_heads(Building& building);
/// Pairs each head with its targets, and sets its classes and their weights.
Dataset match_maps(std::vector<DenseHead>& heads, const Matching& matching);

/// Writes each head's map of each image, and an overlay of it.
std::string predict_maps(const std::vector<DenseHead>& heads, const PredictRequest& request);
Illustrations illustrate_maps(const std::vector<DenseHead>& heads,
                              const IllustrateRequest& request);

/// Summed over the pixels at which the `targets`, as a slice holds them, are known.
at::Tensor dense_loss(const DenseHead& head, const at::Tensor& output, const at::Tensor& targets);

}  // namespace bitflock
