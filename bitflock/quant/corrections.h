#pragma once

// What makes a quantized model better without training it as a whole.

#include "bitflock/fleet/fleet.h"
#include "bitflock/quant/options.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// What all of them work with.
struct Workshop {
  PlainSlices slices;  // the calibration samples
  Names ends;          // the tensors at which quality is measured
  QuantOptions options;
  Fleet& fleet;
  Progress& progress;

  /// At most so many of the samples. Another `draw` gives others, where there are enough.
  [[nodiscard]] PlainSlices few(std::int64_t count, std::int64_t draw = 0) const {
    return {slices.samples.draw(count, Key(draw).with(Purpose::probe)).first, slices.how,
            slices.slice_size};
  }
};

/// Rescales channels between layers, so that those which share a scale have like ranges. The float
/// model computes what it did. Nothing if it has no such layers.
std::optional<Graph> equalize(const Model& model, const Workshop& shop);

/// Gives each Conv and Gemm a bias of its own, so that there is one to correct.
Graph with_own_biases(Graph graph);

// In these, `twin` is the `exact` model as `insert_quantizers` left it.

/// Layer after layer, as the options say: compensates the weights' rounding, and moves the bias
/// until each channel has the float model's mean.
Graph correct_layers(const Model& exact, Graph twin, const Workshop& shop);

/// Block after block, learns whether each weight is better rounded up or down.
Graph learn_rounding(const Model& exact, Graph twin, const Workshop& shop);

}  // namespace bitflock
