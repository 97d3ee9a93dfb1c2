#pragma once

// The steps of the integer path. Their arithmetic is that of ONNX Runtime's integer operators.

#include "bitflock/exec/fusion.h"
#include "bitflock/exec/integer/encoder.h"

namespace bitflock {

/// The activation and the quantizer after a node, which its step takes in.
struct Epilogue {
  const Node* activation;  // may be null
  const Node* quantizer;
  Encoding encoding;

  /// Nothing unless the node reads codes, and its result becomes codes.
  static std::optional<Epilogue> of(const Node& node, const Matcher& matcher);
  /// The node as a step has it: it gives the quantizer's output, whose scale is its last input.
  Node absorb(Node fused, Matcher& matcher) const;
};

/// The quantizer that makes this input of the node, if that is an activation of up to 8 bits.
const Node* codes_in(const Node& node, std::size_t input, const Matcher& matcher);
bool quantizes_activation(const Node* node, const Matcher& matcher);
bool quantizes_weights(const Node* node, const Matcher& matcher);
Encoding encoding_of(const Node& quantizer, const Runtime& runtime);
/// The node under the name of its integer step.
Node as_integer(Node node);
/// The same for a layer, with the inputs of `LayerInput` but the last. Nothing unless it reads
/// codes, and its weights have this rank and a scale for each filter or for all.
std::optional<Node> integer_layer(const Node& layer, std::int64_t rank, const Matcher& matcher);

/// The images and weights are quantized, and the bias may be left out. Without an encoding there is
/// no output scale, and the result is real.
std::unique_ptr<const Step> conv_step(Node node, const std::optional<Encoding>& encoding,
                                      const Runtime& runtime);
}  // namespace bitflock
