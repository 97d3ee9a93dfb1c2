#include "bitflock/graph/builder.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

bool is_half(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

void widen(at::Tensor& tensor) {
  if (is_half(tensor.scalar_type())) tensor = tensor.to(at::kFloat);
}

Attributes cast_to(at::ScalarType type) { return {{"to", std::int64_t{onnx_type_of(type)}}}; }

bool casts_to_half(const Node& node) {
  const std::int64_t to = node.integer("to", 0);
  return node.op == "Cast" && (to == onnx_type_of(at::kHalf) || to == onnx_type_of(at::kBFloat16));
}

void widen_contents(Graph& graph) {
  for (auto& [name, value] : graph.initializers) widen(value);
  for (Node& node : graph.nodes) {
    if (casts_to_half(node)) node.attributes = cast_to(at::kFloat);
    for (auto& [key, value] : node.attributes) {
      if (auto* tensor = std::get_if<at::Tensor>(&value)) widen(*tensor);
    }
    rewrite_bodies(node, [](Graph body) {
      widen_contents(body);
      for (auto* ports : {&body.inputs, &body.outputs}) {
        for (Port& port : *ports) port.type = is_half(port.type) ? at::kFloat : port.type;
      }
      return body;
    });
  }
}

}  // namespace

Graph widen_halves(Graph graph) {
  widen_contents(graph);
  Builder builder(graph);
  for (const Port& input : graph.inputs) {
    if (!is_half(input.type)) continue;
    const std::string wide = builder.fresh_name(input.name + "_float");
    rename_tensor(graph, input.name, wide);
    graph.nodes.insert(graph.nodes.begin(),
                       {"Cast", "", {input.name}, {wide}, cast_to(at::kFloat)});
  }
  for (const Port& output : graph.outputs) {
    if (!is_half(output.type)) continue;
    const std::string wide = builder.fresh_name(output.name + "_float");
    rename_tensor(graph, output.name, wide);
    graph.nodes.push_back({"Cast", "", {wide}, {output.name}, cast_to(output.type)});
  }
  return graph;
}

}  // namespace bitflock
