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
  // A codec trains on weights that its graph computes others from.
  if (graph.metadata.contains("bitflock.codec")) return graph;
  return thaw(fold_constants(std::move(graph)));
}

}  // namespace bitflock
