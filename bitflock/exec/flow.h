#pragma once

// What flows where in a graph, as far as that shows without running it.

#include <set>

#include "bitflock/exec/traits.h"

namespace bitflock {

using TensorSet = std::set<std::string>;

/// In a graph's metadata: the tensors that hold a detector's candidates, a line each. All that
/// reads them is post-processing, and nothing else.
inline constexpr const char* kCandidatesKey = "bitflock.candidates";

/// A graph is a network, and often post-processing: all from where NMS, TopK or ArgMax picks among
/// the network's results. That part is neither trained, quantized nor scored.
class Flow {
 public:
  explicit Flow(const Graph& graph);

  [[nodiscard]] bool in_postprocessing(const Node& node) const {
    return postprocessing_.contains(node.outputs[0]);
  }
  /// A float32 tensor of the network whose values, and not just whose shape, come from an input.
  [[nodiscard]] bool is_activation(const std::string& tensor) const {
    return from_input_.contains(tensor) && floats_.contains(tensor) &&
           !postprocessing_.contains(tensor);
  }
  /// Whether anything about it, if only its shape, depends on an input.
  [[nodiscard]] bool varies(const std::string& tensor) const { return varying_.contains(tensor); }
  /// Whether more than an input's shape goes into it.
  [[nodiscard]] bool has_values_of_input(const std::string& tensor) const {
    return from_input_.contains(tensor);
  }
  [[nodiscard]] bool follows_layer(const std::string& tensor) const {
    return after_layer_.contains(tensor);
  }

 private:
  void follow(const Node& node);
  [[nodiscard]] bool gives_float(const Node& node, std::size_t output) const;

  TensorSet candidates_;
  TensorSet floats_;
  TensorSet varying_;
  TensorSet from_input_;
  TensorSet after_layer_;
  TensorSet postprocessing_;
};

/// The activations that end the network: the outputs, or what post-processing or a cast makes them
/// from.
Names network_outputs(const Graph& graph);

/// Sets that key to the last Concat through which all that post-processing reads has come, or to
/// the ends of a decoder whose queries a TopK picks. Returns whether there are such.
bool mark_candidates(Graph& graph);

/// The tensors from which some weighted layer is still to come. Weights may lie behind quantizers.
TensorSet before_layers(const Graph& graph);

/// The input that takes images: the first with three axes or more, else the first of all.
const Port& main_input(const Graph& graph);
/// A model without one takes its samples singly.
bool has_batch_axis(const Graph& graph, const Port& input);

}  // namespace bitflock
