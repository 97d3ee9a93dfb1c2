#include "bitflock/graph/graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

namespace bitflock {

std::vector<Body> Node::bodies() const {
  std::vector<Body> found;
  for (const auto& [key, value] : attributes) {
    if (const Body* body = std::get_if<Body>(&value)) found.push_back(*body);
  }
  return found;
}

bool Node::is_any_of(std::initializer_list<std::string_view> ops) const {
  return std::ranges::find(ops, op) != ops.end();
}

std::string Port::shape_text() const {
  if (!shape) return "(shape not declared)";
  Names sizes;
  for (const Dimension& dimension : *shape) {
    const std::string symbol = dimension.name.empty() ? "?" : dimension.name;
    sizes.push_back(dimension.size >= 0 ? std::to_string(dimension.size) : symbol);
  }
  return fmt::format("[{}]", fmt::join(sizes, ","));
}

Names Graph::output_names() const {
  Names names;
  for (const Port& output : outputs) names.push_back(output.name);
  return names;
}

at::Tensor Graph::constant(const Node& node, std::size_t input) const {
  if (!node.has_input(input)) return {};
  const auto found = initializers.find(node.inputs[input]);
  return found == initializers.end() ? at::Tensor() : found->second;
}

bool Graph::uses(std::string_view op) const {
  return std::ranges::find(nodes, op, &Node::op) != nodes.end();
}

Links::Links(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) entries_[input].readers.push_back(&node);
    for (const std::string& output : node.outputs) entries_[output].producer = &node;
  }
  for (const Port& output : graph.outputs) entries_[output.name].is_output = true;
  entries_.erase("");
}

const Links::Entry& Links::entry(const std::string& tensor) const {
  static const Entry unknown;
  const auto found = entries_.find(tensor);
  return found == entries_.end() ? unknown : found->second;
}

const Node* Links::producer(const std::string& tensor) const { return entry(tensor).producer; }

const std::vector<const Node*>& Links::readers(const std::string& tensor) const {
  return entry(tensor).readers;
}

const Node* Links::sole_reader(const std::string& tensor) const {
  const Entry& found = entry(tensor);
  return found.readers.size() == 1 && !found.is_output ? found.readers.front() : nullptr;
}

void rename_tensor(Graph& graph, const std::string& from, const std::string& to) {
  for (Node& node : graph.nodes) {
    std::ranges::replace(node.inputs, from, to);
    std::ranges::replace(node.outputs, from, to);
  }
  if (auto entry = graph.initializers.extract(from)) graph.initializers[to] = entry.mapped();
  if (auto entry = graph.codebooks.extract(from)) graph.codebooks[to] = entry.mapped();
}

void prune(Graph& graph) {
  std::set<std::string> needed;
  for (const Port& output : graph.outputs) needed.insert(output.name);
  const auto is_needed = [&](const std::string& name) {
    return !name.empty() && needed.contains(name);
  };
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (std::ranges::any_of(node.outputs, is_needed)) {
      needed.insert(node.inputs.begin(), node.inputs.end());
    }
  }
  std::erase_if(graph.nodes,
                [&](const Node& node) { return std::ranges::none_of(node.outputs, is_needed); });
  std::erase_if(graph.initializers, [&](const auto& entry) { return !is_needed(entry.first); });
  std::erase_if(graph.codebooks, [&](const auto& entry) { return !is_needed(entry.first); });
}

Graph part_between(Graph graph, const Names& inputs, const Names& outputs) {
  const auto is_given = [&](const std::string& name) {
    return std::ranges::count(inputs, name) > 0;
  };
  std::erase_if(graph.nodes,
                [&](const Node& node) { return std::ranges::any_of(node.outputs, is_given); });
  std::erase_if(graph.initializers, [&](const auto& entry) { return is_given(entry.first); });
  graph.inputs.clear();
  graph.outputs.clear();
  for (const std::string& name : inputs) graph.inputs.push_back({name, at::ScalarType::Undefined});
  for (const std::string& name : outputs) graph.outputs.push_back({name});
  prune(graph);
  return graph;
}

}  // namespace bitflock
