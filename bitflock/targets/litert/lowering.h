#pragma once

// Spells a working graph's nodes with LiteRT's operators. A node computes in integers if its
// operands are codes and a quantizer reads its result, and else in float.

#include "bitflock/exec/flow.h"
#include "bitflock/exec/operators.h"
#include "bitflock/targets/litert/network.h"

namespace bitflock::litert {

/// What is written as part of the node in front of it: a Relu or Clip, and the quantizer.
struct Ending {
  std::string output;  // in front of the quantizer
  Bounds bounds;
  Coding coding;

  /// For an operator's options. It takes the bounds that these can express.
  Flag fuse();
};

class Lowering {
 public:
  /// Runs the graph once, to learn the sizes of its tensors and the values of all that follows from
  /// sizes alone. Its inputs have fixed ones. Refuses operators that cannot be written.
  Lowering(const Graph& graph, Network& network);

  /// The inputs must have been set.
  void run();

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const Links& links() const { return links_; }
  [[nodiscard]] Network& network() const { return network_; }

  [[nodiscard]] bool is_constant(const std::string& name) const {
    return !flow_.has_values_of_input(name);
  }
  /// A constant's values. Of other tensors, only the sizes and type are right.
  [[nodiscard]] const at::Tensor& example(const std::string& name) const;
  [[nodiscard]] Ints sizes(const std::string& name) const { return example(name).sizes().vec(); }
  /// The values of an input that must be constant; undefined if it is left out.
  [[nodiscard]] at::Tensor constant(const Node& node, std::size_t input) const;
  /// Names a constant that the graph lacks.
  std::string with_constant(const at::Tensor& values);
  /// Examples of all its inputs.
  [[nodiscard]] Tensors examples(const Node& node) const;

  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  Placed value(const std::string& name);
  void set(const std::string& name, const Placed& value) { values_[name] = value; }

  /// Of a tensor that no quantizer reads, it is float or the tensor's own type.
  [[nodiscard]] Coding coding_after(const std::string& name) const;
  /// Its coding is widened to the type in which a node with these operands computes.
  [[nodiscard]] Ending ending(const std::string& result, const Names& operands);
  /// An operand in that type.
  Placed operand(const std::string& name, const Ending& ending);
  /// Likewise, with as many axes as `order` and stored so. A constant may take `ending`'s codes.
  Id aligned(const std::string& name, const Ints& order, const Ending& ending, bool shares_scale);
  /// The order of the largest operand that is no constant, with so many axes.
  Ints leading_order(const Names& operands, std::size_t rank);
  void finish(const Placed& result, const Ending& ending);

 private:
  Placed with_rank(const std::string& name, std::size_t rank);

  const Graph& graph_;
  Links links_;
  Flow flow_;
  Network& network_;
  std::map<std::string, at::Tensor> examples_;
  std::map<std::string, Placed> values_;
};

[[noreturn]] void refuse(const Node& node, std::string_view reason);

/// Of the kernels whose results lie between 0 or -1, and 1.
Coding fixed_coding(bool is_signed, const Coding& like);

struct Rule {
  std::string_view op;
  void (*lower)(Lowering&, const Node&);
};

// The table's parts, each in its file. Functions of each value need no row.
std::vector<Rule> arithmetic_rules();
std::vector<Rule> layer_rules();
std::vector<Rule> move_rules();
std::vector<Rule> reduction_rules();
std::vector<Rule> window_rules();
/// Null if there is none.
const Rule* rule_for(const Node& node);

/// Writes the activation that begins with this node, and returns whether there is one.
bool lower_activation(Lowering& lowering, const Node& node);
/// Likewise a node that scales and shifts each channel by constants, which keep their precision.
bool lower_affine(Lowering& lowering, const Node& node);

}  // namespace bitflock::litert
