#include "bitflock/exec/flow.h"

#include <algorithm>
#include <ranges>

#include "bitflock/base/text.h"
#include "bitflock/exec/layers.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

// Runtimes have their own operators for this, such as EfficientNMS_TRT.
bool picks(const Node& node) {
  const std::string op = lower_case(node.op);
  return has_trait(node, kPicks) ||
         std::ranges::any_of(
             Names{"nms", "nonmaxsuppression", "detection"},
             [&](const std::string& word) { return op.find(word) != std::string::npos; }) ||
         std::ranges::any_of(node.bodies(), [](const Body& body) {
           return std::ranges::any_of(body->nodes, picks);
         });
}

bool reads_any(const Node& node, const TensorSet& tensors) {
  return std::ranges::any_of(node.inputs,
                             [&](const std::string& name) { return tensors.contains(name); });
}

// The boxes and scores of a decoder that follows a TopK: the two Sigmoids that all outputs come
// from, or else the first two outputs.
Names ends_of_decoder(const Graph& graph, const Flow& flow) {
  const auto decodes = [&](const Node& node) {
    return node.op == "GridSample" && flow.in_postprocessing(node);
  };
  const auto picks_otherwise = [](const Node& node) { return picks(node) && node.op != "TopK"; };
  if (std::ranges::none_of(graph.nodes, decodes) ||
      std::ranges::any_of(graph.nodes, picks_otherwise))
    return {};
  Names outputs = graph.output_names();
  TensorSet front(outputs.begin(), outputs.end());
  Names sigmoids;
  for (const Node& node : graph.nodes | std::views::reverse) {
    const auto is_in_front = [&](const std::string& name) { return front.contains(name); };
    if (std::ranges::none_of(node.outputs, is_in_front) || !flow.follows_layer(node.outputs[0]))
      continue;
    if (multiplies(node)) {
      outputs.resize(outputs.size() < 2 ? 0 : 2);
      return outputs;
    }
    if (node.op == "Sigmoid") {
      sigmoids.push_back(node.outputs[0]);
    } else {
      front.insert(node.inputs.begin(), node.inputs.end());
    }
  }
  return sigmoids.size() == 2 ? sigmoids : Names{};
}

}  // namespace

Flow::Flow(const Graph& graph) {
  if (graph.metadata.contains(kCandidatesKey)) {
    const Names names = split(graph.metadata.at(kCandidatesKey), "\n");
    candidates_.insert(names.begin(), names.end());
  }
  for (const auto& [name, value] : graph.initializers) {
    if (value.scalar_type() == at::kFloat) floats_.insert(name);
  }
  for (const Port& input : graph.inputs) {
    varying_.insert(input.name);
    from_input_.insert(input.name);
    if (input.type == at::kFloat) floats_.insert(input.name);
  }
  for (const Node& node : graph.nodes) follow(node);
}

void Flow::follow(const Node& node) {
  const bool reads_values = !has_trait(node, kReadsOnlyShape);
  const bool from_input = reads_values && reads_any(node, from_input_);
  const bool after_layer = from_input && (multiplies(node) || reads_any(node, after_layer_));
  const bool in_postprocessing = reads_any(node, postprocessing_) || reads_any(node, candidates_) ||
                                 (candidates_.empty() && after_layer && picks(node));
  const bool varying = reads_any(node, varying_);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const std::string& output = node.outputs[i];
    if (output.empty()) continue;
    if (gives_float(node, i)) floats_.insert(output);
    if (varying) varying_.insert(output);
    if (from_input) from_input_.insert(output);
    if (after_layer) after_layer_.insert(output);
    if (in_postprocessing) postprocessing_.insert(output);
  }
}

bool Flow::gives_float(const Node& node, std::size_t output) const {
  const auto like = [&](std::size_t input) {
    return node.has_input(input) && floats_.contains(node.inputs[input]);
  };
  if (has_trait(node, kGivesIntegers) || (output == 1 && has_trait(node, kGivesPlacesToo)))
    return false;
  if (node.op == "Cast") return node.integer("to", 0) == onnx_type_of(at::kFloat);
  if (has_trait(node, kTypeOfSecondInput)) return like(1);
  if (node.op == "OneHot") return like(2);
  if (node.op == "ConstantOfShape")
    return !node.attributes.contains("value") ||
           node.attribute<at::Tensor>("value").scalar_type() == at::kFloat;
  if (node.bodies().empty()) return like(0);
  const std::vector<Port>& results = node.bodies().front()->outputs;
  const std::size_t index = output + (node.op == "Loop" ? 1 : 0);
  return index < results.size() && results[index].type == at::kFloat;
}

Names network_outputs(const Graph& graph) {
  const Flow flow(graph);
  const Links links(graph);
  Names found;
  TensorSet seen;
  Names waiting = graph.output_names();
  std::ranges::reverse(waiting);
  while (!waiting.empty()) {
    const std::string tensor = waiting.back();
    waiting.pop_back();
    if (!flow.follows_layer(tensor) || !seen.insert(tensor).second) continue;
    if (flow.is_activation(tensor)) {
      found.push_back(tensor);
    } else {
      const Names& sources = links.producer(tensor)->inputs;
      waiting.insert(waiting.end(), sources.rbegin(), sources.rend());
    }
  }
  return found.empty() ? graph.output_names() : found;
}

bool mark_candidates(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, picks)) return false;
  const Flow flow(graph);
  if (const Names both = ends_of_decoder(graph, flow); !both.empty()) {
    graph.metadata[kCandidatesKey] = both[0] + "\n" + both[1];
    return true;
  }
  const Names ends = network_outputs(graph);
  TensorSet front(ends.begin(), ends.end());
  for (const Port& output : graph.outputs) front.erase(output.name);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    std::size_t made = 0;
    for (const std::string& output : node->outputs) made += front.erase(output);
    if (made == 0) continue;
    if (multiplies(*node)) return false;
    if (front.empty() && node->op == "Concat") {
      graph.metadata[kCandidatesKey] = node->outputs[0];
      return true;
    }
    for (const std::string& input : node->inputs) {
      if (flow.has_values_of_input(input)) front.insert(input);
    }
  }
  return false;
}

TensorSet before_layers(const Graph& graph) {
  TensorSet before;
  const Flow flow(graph);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool is_layer = multiplies(*node) && node->has_input(1) &&
                          !flow.varies(node->inputs[1]) && !flow.in_postprocessing(*node) &&
                          !takes_expectation(graph, *node);
    if (!is_layer && std::ranges::none_of(node->outputs, [&](const std::string& name) {
          return before.contains(name);
        }))
      continue;
    for (const std::string& input : node->inputs) {
      if (flow.is_activation(input)) before.insert(input);
    }
  }
  return before;
}

const Port& main_input(const Graph& graph) {
  if (graph.inputs.empty()) throw InputError("the model has no input");
  const auto found = std::ranges::find_if(
      graph.inputs, [](const Port& port) { return !port.shape || port.shape->size() >= 3; });
  return found == graph.inputs.end() ? graph.inputs.front() : *found;
}

bool has_batch_axis(const Graph& graph, const Port& input) {
  if (!input.shape) return true;
  if (input.shape->empty()) return false;
  const std::int64_t first = input.shape->front().size;
  const Port& main = main_input(graph);
  if (input.name != main.name)
    return has_batch_axis(graph, main) && first == (main.shape ? main.shape->front().size : -1);
  return first <= 1 || (input.shape->size() != 1 && input.shape->size() != 3);
}

}  // namespace bitflock
