#pragma once

#include "bitflock/quant/scales.h"

namespace bitflock {

/// Adds quantizers to the placed activations, with a scale for each group, and to the weights and
/// biases of the layers. Every tensor keeps its name, and its quantizer gives a new one. So an
/// output that is quantized has a new name too, until `restore_output_names`.
Graph insert_quantizers(Graph graph, const Precisions& precisions, const Placement& placement,
                        const std::vector<Scale>& scales, const QuantOptions& options);

Graph restore_output_names(Graph graph, const Names& names);

/// The graph in float again, with the weights that it has now.
Graph remove_quantizers(Graph graph);

/// The Quantizer that reads this activation, or null.
const Node* quantizer_of(const Links& links, const std::string& tensor);

}  // namespace bitflock
