#pragma once

#include "bitflock/quant/options.h"

namespace bitflock {

struct Violation {
  std::string where;  // a node or a tensor
  std::string rule;
};

/// Where the working graph of any file breaks the target's rules.
std::vector<Violation> find_violations(const Graph& graph, const QuantOptions& options);

}  // namespace bitflock
