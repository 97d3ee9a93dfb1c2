#pragma once

#include <span>

#include "bitflock/exec/traits.h"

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

using Call = const OpCall&;

struct Operator {
  std::string_view name;
  std::size_t required_inputs;
  Tensors (*run)(const OpCall&);  // null for one that is only carried through post-processing
  std::uint32_t traits = 0;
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
std::vector<Operator> pooling_operators();
std::vector<Operator> quantization_operators();
std::vector<Operator> recurrent_operators();
std::vector<Operator> reduction_operators();
std::vector<Operator> resampling_operators();
std::vector<Operator> selection_operators();
std::vector<Operator> shape_operators();

/// How many of its first inputs the node computes on. It takes the others wherever they are.
std::size_t computed_inputs(const Node& node);

/// The tensors, with the first `count` on a GPU if any of those is.
Tensors on_one_device(std::span<const at::Tensor> tensors, std::size_t count = SIZE_MAX);

/// Evaluates a node. A failure names the node.
Tensors run_node(const OpCall& call);

/// Rethrows the exception being handled as an error that names the node.
[[noreturn]] void blame(const Node& node);

bool is_supported(std::string_view op);

/// The names of the nodes that cannot run, by operator. Post-processing need not run.
std::map<std::string, Names> unsupported_nodes(const Graph& graph);

/// Throws one InputError that lists all unsupported nodes.
void require_supported(const Graph& graph, const std::string& source);

}  // namespace bitflock
