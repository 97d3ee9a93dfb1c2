#include "bitflock/exec/operators.h"
#include "bitflock/passes/passes.h"

namespace bitflock {

Graph import_graph(Graph graph, const std::string& source) {
  if (graph.opset < kOldestOpset) {
    throw InputError("model '{}' uses ONNX opset {}; export it with opset {} or later", source,
                     graph.opset, kOldestOpset);
  }
  prune(graph);
  graph = widen_halves(upgrade_opset(std::move(graph)));
  require_supported(graph, source);
  return thaw(fold_constants(std::move(graph)));
}

}  // namespace bitflock
