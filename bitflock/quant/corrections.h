#pragma once

// What makes a quantized model better without training it as a whole.

#include "bitflock/quant/activation_cache.h"
#include "bitflock/quant/options.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// What all of them work with.
struct CalibrationContext {
  PlainSlices slices;  // the calibration samples
  Names ends;          // the tensors at which quality is measured
  QuantOptions options;
  Fleet& fleet;
  Progress& progress;
  const Task& task;

  /// At most so many of the samples. Another `draw` gives others, where there are enough.
  [[nodiscard]] PlainSlices few(std::int64_t count, std::int64_t draw = 0) const {
    return {slices.samples.draw(count, Key(draw).with(Purpose::probe)).first, slices.how,
            slices.slice_size};
  }
};

/// Cross-layer equalization: rescales channels between layers, so that those which share a scale
/// have like ranges. The float model computes what it did. Nothing if it has no such layers.
std::optional<Graph> equalize(const Model& model, const CalibrationContext& context);

/// Gives each Conv and Gemm a bias of its own, so that there is one to correct.
Graph with_own_biases(Graph graph);

// In these, `twin` is the `exact` model as `insert_quantizers` left it.

/// Layer after layer, as the options say: GPTQ, and bias correction, which moves the bias
/// until each channel has the float model's mean.
Graph correct_layers(const Model& exact, Graph twin, const CalibrationContext& context);

/// AdaRound: block after block, it learns whether each weight is better rounded up or down.
Graph adaround(const Model& exact, Graph twin, const CalibrationContext& context);

/// Rounds a layer's weights one input after the other, and moves those still to come so that they
/// make up for each error, as far as the inputs go together (Frantar et al., GPTQ). `layer` is a
/// node of the `twin`, and the `cache` holds its rounded inputs, which count in steps of
/// `input_step`. Returns the weights on their
/// steps, or nothing for a layer that does not suit this.
at::Tensor gptq_weights(const Node& layer, const Graph& twin, const at::Tensor& input_step,
                        ActivationCache& cache, const QuantOptions& options, Fleet& fleet);

}  // namespace bitflock
