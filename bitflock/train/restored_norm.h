#pragma once

// Exporters fold batch normalization away, and a deep model learns badly without it.

#include "bitflock/data/slices.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/train/model.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

/// For each tensor, its channels' means and mean squares as [2, channels].
Tensors moments_of(const Model& model, const Names& tensors, const Ints& channels,
                   const PlainSlices& slices, Fleet& fleet, Progress& progress);

/// With a BatchNormalization after each inner convolution that trains. It has the samples'
/// statistics, and the model computes what it did.
Graph restore_batch_norm(const Model& folded, const FrozenLayers& frozen, const PlainSlices& slices,
                         Fleet& fleet, Progress& progress);

}  // namespace bitflock
