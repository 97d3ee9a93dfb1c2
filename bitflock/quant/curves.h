#pragma once

#include "bitflock/graph/graph.h"

namespace bitflock {

/// An activation function, in however many nodes it is spelled: SiLU takes two, and GELU five.
struct Curve {
  std::string input;
  std::vector<const Node*> nodes;  // the last gives its result

  /// The curve that is all that reads the tensor, if any.
  static std::optional<Curve> after(const Graph& graph, const Links& links,
                                    const std::string& tensor);

  [[nodiscard]] const std::string& output() const { return nodes.back()->outputs[0]; }
  [[nodiscard]] at::Tensor of(const Graph& graph, const at::Tensor& values) const;
};

}  // namespace bitflock
