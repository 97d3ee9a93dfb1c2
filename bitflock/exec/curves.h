#pragma once

#include "bitflock/graph/graph.h"

namespace bitflock {

/// A function of each value, apart from the graph that it came from.
struct Formula {
  std::string input;
  std::vector<Node> nodes;
  std::map<std::string, at::Tensor> constants;

  at::Tensor operator()(const at::Tensor& values) const;
};

/// An activation function, in however many nodes it is spelled: SiLU takes two, and GELU five.
struct Curve {
  std::string input;
  std::vector<const Node*> nodes;  // the last gives its result

  /// The curves that are all that reads the tensor, the shortest first.
  static std::vector<Curve> all_after(const Graph& graph, const Links& links,
                                      const std::string& tensor, bool with_quantizers = false);
  /// The longest of them, if any.
  static std::optional<Curve> after(const Graph& graph, const Links& links,
                                    const std::string& tensor);

  [[nodiscard]] const std::string& output() const {
    return nodes.empty() ? input : nodes.back()->outputs[0];
  }
  [[nodiscard]] Formula formula(const Graph& graph) const;
};

}  // namespace bitflock
