#pragma once

// The steps of the integer path. Their arithmetic is that of ONNX Runtime's integer operators.

#include <memory>

#include "bitflock/exec/integer/encoder.h"
#include "bitflock/exec/runtime.h"
#include "bitflock/exec/step.h"

namespace bitflock {

/// Inputs: real values, scale.
std::unique_ptr<const Step> quantize_step(Node node, const Encoding& encoding);
/// Inputs: weights, scale. Scales run along the first axis, or along either of a matrix.
std::unique_ptr<const Step> quantize_weights_step(Node node);
/// Inputs: codes, codes, output scale.
std::unique_ptr<const Step> add_step(Node node, const Encoding& encoding);
/// Inputs: codes. The output has the input's scale.
std::unique_ptr<const Step> max_pool_step(Node node);
/// Inputs: codes, output scale.
std::unique_ptr<const Step> global_average_step(Node node, const Encoding& encoding);
struct ConvInput {
  enum Place : std::uint8_t { kImages, kWeights, kBias, kInputScale, kWeightScale, kOutputScale };
};

/// The images and weights are quantized, and the bias may be left out. Without an encoding there is
/// no output scale, and the result is real.
std::unique_ptr<const Step> conv_step(Node node, const std::optional<Encoding>& encoding,
                                      const Runtime& runtime);
/// A Gemm or MatMul with a real result, and the inputs of such a convolution. `filter_axis` is the
/// axis of its weights that runs over its outputs.
std::unique_ptr<const Step> matrix_step(const Node& node, std::int64_t filter_axis,
                                        const Runtime& runtime);

}  // namespace bitflock
