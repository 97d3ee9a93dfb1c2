#include "bitflock/graph/builder.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <numeric>

namespace bitflock {

Builder::Builder(Graph& graph) : graph_(graph) { reserve_names_of(graph); }

void Builder::reserve_names_of(const Graph& graph) {
  for (const Port& input : graph.inputs) taken_.insert(input.name);
  for (const auto& [name, value] : graph.initializers) taken_.insert(name);
  for (const Node& node : graph.nodes) {
    taken_.insert(node.name);
    taken_.insert(node.outputs.begin(), node.outputs.end());
    for (const Body& body : node.bodies()) reserve_names_of(*body);
  }
}

std::string Builder::fresh_name(const std::string& base) {
  std::string name = base;
  for (int number = 2; !taken_.insert(name).second; ++number) {
    name = fmt::format("{}_{}", base, number);
  }
  return name;
}

std::string Builder::constant(const std::string& base, at::Tensor value) {
  std::string name = fresh_name(base);
  graph_.initializers[name] = std::move(value);
  return name;
}

std::string Builder::node(std::string_view op, const std::string& base, Names inputs,
                          Attributes attributes) {
  std::string output = fresh_name(base);
  graph_.nodes.push_back({std::string(op), "", std::move(inputs), {output}, std::move(attributes)});
  return output;
}

std::vector<Node> Builder::take_nodes() { return std::exchange(graph_.nodes, {}); }

at::Tensor normal_tensor(const Ints& sizes, double deviation, Key key) {
  at::Tensor tensor = at::empty(sizes, at::kFloat);
  Random random(key);
  std::generate_n(tensor.data_ptr<float>(), tensor.numel(),
                  [&] { return static_cast<float>(random.normal() * deviation); });
  return tensor;
}

at::Tensor int_tensor(const Ints& values) { return at::tensor(values, at::kLong); }

Ints to_ints(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor host = tensor.to(at::kCPU, at::kLong).contiguous();
  const auto* first = host.const_data_ptr<std::int64_t>();
  return {first, first + host.numel()};
}

Ints counting(std::size_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

}  // namespace bitflock
