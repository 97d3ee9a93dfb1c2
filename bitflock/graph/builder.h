#pragma once

#include <set>

#include "bitflock/base/random.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Adds to a graph, under names that nothing in it has.
class Builder {
 public:
  explicit Builder(Graph& graph);

  /// Reserves and returns `base`, with a number added if it is taken.
  std::string fresh_name(const std::string& base);
  /// Adds an initializer and returns its name.
  std::string constant(const std::string& base, at::Tensor value);
  /// Appends a node whose one output is named after `base`, and returns that name.
  std::string node(std::string_view op, const std::string& base, Names inputs,
                   Attributes attributes = {});
  /// Removes all nodes and hands them over, for a pass that appends their replacements.
  std::vector<Node> take_nodes();

 private:
  void reserve_names_of(const Graph& graph);

  Graph& graph_;
  std::set<std::string> taken_;
};

/// Fresh weights, drawn from a normal distribution around zero.
at::Tensor normal_tensor(const Ints& sizes, double deviation, Key key);
/// 0, 1, 2 and so on.
Ints counting(std::size_t count);

/// A one-dimensional int64 tensor.
at::Tensor int_tensor(const Ints& values);
/// The elements of an integer tensor; none if it is undefined.
Ints to_ints(const at::Tensor& tensor);

}  // namespace bitflock
