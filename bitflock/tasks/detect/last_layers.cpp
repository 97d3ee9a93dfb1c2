#include "bitflock/tasks/detect/detect.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/base/text.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

constexpr double kInitialDeviation = 0.01;
constexpr double kRareLogit = -5;  // of the chance that a candidate is an object

// Those that score the classes, and with anchors all else too.
std::vector<Node*> class_layers(Graph& graph, const Head& head) {
  const TensorSet inner = before_layers(graph);
  const std::int64_t filters =
      head.has_anchors() ? std::ssize(head.levels[0].anchors) * head.values() : head.classes;
  std::vector<Node*> layers;
  for (Node& node : graph.nodes) {
    if (node.op == "Conv" && is_weighted_layer(graph, node) && !inner.contains(node.outputs[0]) &&
        node.integer("group", 1) == 1 && graph.constant(node, 1).size(0) == filters)
      layers.push_back(&node);
  }
  if (layers.size() > head.levels.size()) {  // the boxes or the objectness have as many filters
    std::erase_if(layers, [](const Node* node) {
      const std::string names = lower_case(node->label() + node->inputs[1]);
      return names.find("cls") == std::string::npos && names.find("cv3") == std::string::npos;
    });
  }
  if (layers.size() != head.levels.size())
    throw InputError(
        "a new head needs a last Conv with {} filters for each of the model's {} grids, but there "
        "are {}; export the model with the data's classes",
        filters, head.levels.size(), layers.size());
  return layers;
}

void refill(Graph& graph, Node& layer, const Head& head, const Ints& inherited, bool untrained,
            Key key) {
  const at::Tensor old_weights = graph.constant(layer, 1);
  const at::Tensor old_bias =
      layer.has_input(2) ? graph.constant(layer, 2) : at::zeros({old_weights.size(0)});
  const std::int64_t common = head.has_anchors() ? head.first_class() : 0;
  const std::int64_t classes = std::ssize(inherited);
  const std::int64_t anchors = old_weights.size(0) / (common + head.classes);
  Ints sizes = old_weights.sizes().vec();
  sizes[0] = anchors * (common + classes);
  const at::Tensor weights = normal_tensor(sizes, kInitialDeviation, key);
  const at::Tensor bias = at::full(
      {sizes[0]}, head.has_objectness() ? -std::log(static_cast<double>(classes)) : kRareLogit);
  for (std::int64_t filter = 0; filter < sizes[0]; ++filter) {
    const std::int64_t value = filter % (common + classes);
    if (value < common) bias[filter] = value == 4 ? kRareLogit : 0;
    if (untrained || (value >= common && inherited[value - common] < 0)) continue;
    const std::int64_t source = filter / (common + classes) * (common + head.classes) +
                                (value < common ? value : common + inherited[value - common]);
    weights[filter] = old_weights[source];
    bias[filter] = old_bias[source];
  }
  Builder builder(graph);
  layer.inputs = {layer.inputs[0], builder.constant("head.weight", weights),
                  builder.constant("head.bias", bias)};
}

// Follows the classes to the outputs, and corrects their count wherever a constant has it.
class Recounter {
 public:
  Recounter(Graph& graph, const Head& head, std::int64_t classes)
      : graph_(graph), builder_(graph), head_(head), added_(classes - head.classes) {}

  void follow(TensorSet carriers) {
    for (Node& node : graph_.nodes) {
      const auto carrier = std::ranges::find_if(
          node.inputs, [&](const std::string& name) { return carriers.contains(name); });
      if (carrier == node.inputs.end() || node.op == "Shape") continue;
      if (node.op == "Split") {
        recount(node, 1, [](const Ints& sizes) { return sizes.size() - 1; });
        carriers.insert(node.outputs.back());
        continue;
      }
      if (node.op == "Reshape") recount_shape(node);
      if (node.op == "Slice" && !recount_slice(node)) continue;
      carriers.insert(node.outputs[0]);
    }
  }

 private:
  [[nodiscard]] bool counts_classes(std::int64_t size) const {
    constexpr std::int64_t kDistances = 64;
    return size == head_.values() ||
           (!head_.has_anchors() && (size == head_.classes || size == head_.classes + kDistances));
  }

  template <class Choose>
  void recount(Node& node, std::size_t input, Choose choose) {
    Ints values = to_ints(graph_.constant(node, input));
    const std::size_t place = values.empty() ? 0 : choose(values);
    if (place >= values.size()) return;
    values[place] += added_;
    node.inputs[input] = builder_.constant("head.sizes", int_tensor(values));
  }

  // Only the first such size, since a grid's side may happen to be the same.
  void recount_shape(Node& node) {
    const auto first_from = [&](std::size_t start) {
      return [this, start](const Ints& sizes) {
        std::size_t place = start;
        while (place < sizes.size() && !counts_classes(sizes[place])) ++place;
        return place;
      };
    };
    recount(node, 1, first_from(head_.has_anchors() ? 2 : 1));
    for (Node& maker : graph_.nodes) {
      if (maker.op != "Concat" || maker.outputs[0] != node.inputs[1] ||
          !recounted_.insert(maker.outputs[0]).second)
        continue;
      for (std::size_t input = head_.has_anchors() ? 2 : 1; input < maker.inputs.size(); ++input)
        recount(maker, input, first_from(0));
    }
  }

  // Returns whether the slice reaches the classes.
  bool recount_slice(Node& node) {
    const Ints ends = to_ints(graph_.constant(node, 2));
    if (ends.size() != 1) return true;
    if (ends[0] > 4 && counts_classes(ends[0]))
      recount(node, 2, [](const Ints& /*ends*/) { return std::size_t{0}; });
    return ends[0] >= head_.values();
  }

  Graph& graph_;
  Builder builder_;
  const Head& head_;
  std::int64_t added_;
  TensorSet recounted_;
};

}  // namespace

Graph silenced(Graph graph) {
  const TensorSet inner = before_layers(graph);
  for (const LayerWeight& weight : layer_weights(graph)) {
    if (!inner.contains(weight.layer->outputs[0]))
      graph.initializers[weight.name] = at::zeros_like(graph.initializers[weight.name]);
  }
  return graph;
}

Names replace_classes(Graph& graph, const Head& head, const Ints& inherited, bool untrained,
                      Key key) {
  Names fresh;
  TensorSet carriers;
  for (Node* layer : class_layers(graph, head)) {
    refill(graph, *layer, head, inherited, untrained, key.with(std::ssize(fresh)));
    fresh.insert(fresh.end(), {layer->inputs[1], layer->inputs[2]});
    carriers.insert(layer->outputs[0]);
  }
  Recounter(graph, head, std::ssize(inherited)).follow(carriers);
  prune(graph);
  return fresh;
}

}  // namespace bitflock
