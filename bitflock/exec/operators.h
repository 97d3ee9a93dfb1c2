#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "bitflock/graph/graph.h"

namespace bitflock {

using Tensors = std::vector<at::Tensor>;

/// One evaluation of a node.
struct OpCall {
  const Node& node;
  std::span<const at::Tensor> inputs;
  /// The batch size that the file was exported with, where a Reshape or Resize may replace it by
  /// the real one.
  std::int64_t baked_batch = 0;

  /// Undefined for an optional input that was left out.
  at::Tensor operator[](std::size_t index) const {
    return index < inputs.size() ? inputs[index] : at::Tensor();
  }
};

struct Operator {
  std::string_view name;
  std::size_t required_inputs;
  Tensors (*run)(const OpCall&);
  std::size_t most_outputs = 1;
};

inline constexpr std::size_t kAnyNumber = SIZE_MAX;

// The table's parts, one for each file in ops/.
std::vector<Operator> arithmetic_operators();
std::vector<Operator> coding_operators();
std::vector<Operator> control_operators();
std::vector<Operator> grid_operators();
std::vector<Operator> indexing_operators();
std::vector<Operator> layer_operators();
std::vector<Operator> normalization_operators();
std::vector<Operator> quantization_operators();
std::vector<Operator> reduction_operators();
std::vector<Operator> resampling_operators();
std::vector<Operator> selection_operators();
std::vector<Operator> shape_operators();

/// Evaluates a node. A failure names the node.
Tensors run_node(const OpCall& call);

/// Rethrows the exception being handled as an error that names the node.
[[noreturn]] void blame(const Node& node);

bool is_supported(std::string_view op);

/// The names of the nodes that cannot run, by operator. Those in the graph's tail need not.
std::map<std::string, Names> unsupported_nodes(const Graph& graph);

/// Throws one InputError that lists all unsupported nodes.
void require_supported(const Graph& graph, const std::string& source);

}  // namespace bitflock
