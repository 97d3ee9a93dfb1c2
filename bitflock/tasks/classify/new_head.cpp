#include <ATen/ops/zeros.h>

#include "bitflock/graph/builder.h"
#include "bitflock/tasks/classify/classify.h"

namespace bitflock {
namespace {

constexpr double kInitialDeviation = 0.01;

// The nodes from the output back to the last layer, which comes last.
std::vector<Node*> path_to_head(Graph& graph) {
  std::vector<Node*> path;
  std::string tensor = graph.outputs.front().name;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->outputs[0] != tensor) continue;
    path.push_back(&*node);
    if (is_weighted_layer(graph, *node) && node->integer("group", 1) == 1) return path;
    const bool constant_first = graph.constant(*node, 0).defined();
    const bool joins_branches =
        node->op == "Add" && !constant_first && !graph.constant(*node, 1).defined();
    const bool passes = has_trait(*node, kRelays | kPools | kPoolsGlobally | kRectifier) ||
                        node->is_any_of({"Add", "ReduceMean", "Softmax"});
    if (!passes || joins_branches) break;
    tensor = node->inputs.at(constant_first ? 1 : 0);
  }
  throw InputError(
      "train.head=new needs a model that ends in a Gemm, MatMul or Conv, but '{}' is in the way",
      tensor);
}

}  // namespace

Names replace_last_layer(Graph& graph, std::int64_t classes, Key key) {
  const std::vector<Node*> path = path_to_head(graph);
  Builder builder(graph);
  Node& head = *path.back();
  Ints sizes = graph.constant(head, 1).sizes().vec();
  const std::int64_t old_classes =
      std::exchange(sizes[output_axis(head, graph.constant(head, 1))], classes);
  const auto with_new_count = [&](Ints values) {
    // The first is the batch.
    std::replace(values.begin() + (values.size() > 1 ? 1 : 0), values.end(), old_classes, classes);
    return values;
  };

  Names fresh = {builder.constant("head.weight", normal_tensor(sizes, kInitialDeviation, key))};
  head.inputs = {head.inputs[0], fresh[0]};
  if (head.op != "MatMul")
    head.inputs.push_back(fresh.emplace_back(builder.constant("head.bias", at::zeros({classes}))));
  for (Node* node : path) {
    for (std::size_t input = 0; input < node->inputs.size(); ++input) {
      const at::Tensor old = graph.constant(*node, input);
      if (!old.defined()) continue;
      if (node->op == "Add") {
        Ints bias_sizes = old.sizes().vec();
        std::ranges::replace(bias_sizes, old_classes, classes);
        node->inputs[input] =
            fresh.emplace_back(builder.constant("head.bias", at::zeros(bias_sizes)));
      }
      if (node->op == "Reshape")
        node->inputs[input] =
            builder.constant("head.shape", int_tensor(with_new_count(to_ints(old))));
    }
  }
  if (auto& shape = graph.outputs.front().shape) {
    for (std::size_t axis = 1; axis < shape->size(); ++axis) {
      if ((*shape)[axis].size == old_classes) (*shape)[axis].size = classes;
    }
  }
  prune(graph);
  return fresh;
}

}  // namespace bitflock
