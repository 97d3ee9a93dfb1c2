#include "bitflock/exec/operators.h"
#include "bitflock/graph/opsets.h"
#include "bitflock/passes/flagged_layers.h"
#include "bitflock/passes/passes.h"

namespace bitflock {

Graph import_graph(Graph graph, const std::string& source) {
  if (graph.opset < kOldestOpset)
    throw InputError("model '{}' uses ONNX opset {}; export it with opset {} or later", source,
                     graph.opset, kOldestOpset);
  // What was built from Darknet's files or from weights has the working opset by no one's choice.
  const bool is_codec = graph.metadata.contains("bitflock.codec");
  const bool is_built_here = is_codec || graph.metadata.contains("bitflock.size_step");
  graph.metadata.erase(kFileOpsetKey);
  note_file_opset(graph,
                  is_built_here && graph.opset == kWorkingOpset ? kLeastFileOpset : graph.opset);
  prune(graph);
  graph = widen_halves(unfuse(upgrade_opset(std::move(graph))));
  require_supported(graph, source);
  // A codec trains on weights that its graph computes others from.
  if (is_codec) return graph;
  return thaw(with_wide_quantizers(fold_constants(flag_spelled_layers(std::move(graph)))));
}

}  // namespace bitflock
