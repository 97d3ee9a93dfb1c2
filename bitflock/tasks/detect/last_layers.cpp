#include "bitflock/tasks/detect/detect.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/base/text.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/metadata.h"

namespace bitflock {
namespace {

constexpr double kInitialDeviation = 0.01;
constexpr double kRareLogit = -5;  // of the chance that a candidate is an object

// One for each grid. Where others have as many filters, its name holds one of the `hints`.
std::vector<Node*> last_layers_with(Graph& graph, const Head& head, std::int64_t filters,
                                    const Names& hints) {
  const TensorSet inner = before_layers(graph);
  const Graph leading =
      part_between(graph, {main_input(graph).name}, {network_outputs(graph).front()});
  const Links links(leading);
  std::vector<Node*> layers;
  for (Node& node : graph.nodes) {
    if (node.op == "Conv" && is_weighted_layer(graph, node) && !inner.contains(node.outputs[0]) &&
        node.integer("group", 1) == 1 && graph.constant(node, 1).size(0) == filters &&
        (head.has_output_for_each_level() || links.producer(node.outputs[0]) != nullptr))
      layers.push_back(&node);
  }
  if (layers.size() > head.levels.size()) {
    std::erase_if(layers, [&](const Node* node) {
      const std::string names = lower_case(node->label() + node->inputs[1]);
      return std::ranges::none_of(
          hints, [&](const std::string& hint) { return names.find(hint) != std::string::npos; });
    });
  }
  if (layers.size() != head.levels.size())
    throw InputError(
        "a new head needs a last Conv with {} filters for each of the model's {} grids, but there "
        "are {}; export the model with the data's classes",
        filters, head.levels.size(), layers.size());
  return layers;
}

// Those that score the classes, and with anchors all else too.
std::vector<Node*> class_layers(Graph& graph, const Head& head) {
  return last_layers_with(
      graph, head,
      head.has_anchors() ? std::ssize(head.levels[0].anchors) * head.values() : head.classes,
      {"cls", "cv3"});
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
    const Flow flow(graph_);
    for (Node& node : graph_.nodes) {
      const auto carrier = std::ranges::find_if(
          node.inputs, [&](const std::string& name) { return carriers.contains(name); });
      if (carrier == node.inputs.end() || node.op == "Shape" || flow.in_postprocessing(node))
        continue;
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

// A Reshape of keypoints has their values, or else their count, after the batch.
void recount_keypoints(Graph& graph, TensorSet carriers, const Extras& before, std::int64_t count) {
  const Flow flow(graph);
  Builder builder(graph);
  TensorSet done;
  const auto recount = [&](Node& node, std::size_t input, std::size_t place) {
    Ints sizes = to_ints(graph.constant(node, input));
    if (place >= sizes.size() ||
        (sizes[place] != before.count && sizes[place] != before.keypoints()))
      return;
    sizes[place] = sizes[place] == before.count ? count * before.for_each_keypoint : count;
    node.inputs[input] = builder.constant("head.sizes", int_tensor(sizes));
  };
  for (Node& node : graph.nodes) {
    const auto carries = [&](const std::string& name) { return carriers.contains(name); };
    if (node.op == "Shape" || flow.in_postprocessing(node) ||
        std::ranges::none_of(node.inputs, carries))
      continue;
    carriers.insert(node.outputs.begin(), node.outputs.end());
    if (node.op != "Reshape") continue;
    recount(node, 1, 1);
    for (Node& maker : graph.nodes) {
      if (maker.op == "Concat" && maker.outputs[0] == node.inputs[1] &&
          done.insert(maker.outputs[0]).second)
        recount(maker, 1, 0);
    }
  }
}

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

Names replace_keypoints(Graph& graph, const Head& head, std::int64_t count, Key key) {
  Names fresh;
  TensorSet carriers;
  Builder builder(graph);
  for (Node* layer : last_layers_with(graph, head, head.extras.count, {"cv4", "kpt"})) {
    Ints sizes = graph.constant(*layer, 1).sizes().vec();
    sizes[0] = count * head.extras.for_each_keypoint;
    layer->inputs = {
        layer->inputs[0],
        builder.constant("keypoints.weight",
                         normal_tensor(sizes, kInitialDeviation, key.with(std::ssize(fresh)))),
        builder.constant("keypoints.bias", at::zeros({sizes[0]}))};
    fresh.insert(fresh.end(), {layer->inputs[1], layer->inputs[2]});
    carriers.insert(layer->outputs[0]);
  }
  recount_keypoints(graph, carriers, head.extras, count);
  graph.metadata[kKeypointShapeKey] = fmt::format("[{}, {}]", count, head.extras.for_each_keypoint);
  graph.metadata.erase("kpt_names");
  prune(graph);
  return fresh;
}

// Only a Sigmoid whose result goes into the rows as it is can be that of the classes.
Names undecoded_tensors(const Graph& graph) {
  const Links links(graph);
  Names logits;
  for (Names waiting = {network_outputs(graph).front()}; !waiting.empty();) {
    const Node* maker = links.producer(waiting.back());
    waiting.pop_back();
    if (maker != nullptr && maker->op == "Sigmoid") logits.push_back(maker->inputs[0]);
    if (maker != nullptr && maker->is_any_of({"Concat", "Transpose"}))
      waiting.insert(waiting.end(), maker->inputs.begin(), maker->inputs.end());
  }
  Names names = logits.size() == 1 ? logits : Names{};
  for (const Node& node : graph.nodes) {
    if (takes_expectation(graph, node)) names.push_back(node.inputs[0]);
  }
  return names;
}

}  // namespace bitflock
