#include <ATen/ops/empty.h>

#include <algorithm>

#include "bitflock/exec/traits.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/opsets.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

constexpr std::int64_t kOldIrVersion = 6;

// Drops the later options that change nothing here, and says whether there were only such.
bool drop_later_options(Node& node) {
  // A zero in a Reshape's sizes would mean an empty tensor.
  for (const char* key : {"allowzero", "num_outputs", "saturate"}) node.attributes.erase(key);
  Attributes defaults = {{"antialias", std::int64_t{0}},
                         {"keep_aspect_ratio_policy", "stretch"},
                         {"noop_with_empty_axes", std::int64_t{0}},
                         {"select_last_index", std::int64_t{0}},
                         {"start", std::int64_t{0}}};
  if (node.op == "AveragePool" && node.attribute<Ints>("dilations", Ints{1, 1}) == Ints{1, 1})
    node.attributes.erase("dilations");
  for (const auto& [key, fallback] : defaults) {
    const auto* text = std::get_if<std::string>(&fallback);
    if (text != nullptr ? node.attribute<std::string>(key, *text) != *text
                        : node.integer(key, 0) != 0)
      return false;
    node.attributes.erase(key);
  }
  return !node.attributes.contains("end") && !node.attributes.contains("axes") &&
         !(node.op == "Pad" && node.has_input(3)) &&
         node.attribute<std::string>("mode", "") != "wrap" &&
         node.attribute<std::string>("coordinate_transformation_mode", "") !=
             "half_pixel_symmetric";
}

bool lower(Node& node, Graph& graph, Builder& builder) {
  if (!has_trait(node, kInOpset11) || !drop_later_options(node) ||
      !move_to_attributes(node, graph, kOldOpset))
    return false;
  if (node.op == "HardSwish") {
    node.op = "Mul";
    node.inputs.push_back(
        builder.node("HardSigmoid", node.outputs[0] + "_gate", node.inputs, {{"alpha", 1.0F / 6}}));
  }
  for (std::size_t input = 1; node.op == "Resize" && input <= 2; ++input) {
    if (!node.has_input(input))
      node.inputs.at(input) = builder.constant("nothing", at::empty({0}, at::kFloat));
  }
  if (node.op != "Softmax") return true;
  // The old one takes all axes from `axis` on as one, which is the same only for the last.
  const std::int64_t axis = node.integer("axis", -1);
  node.attributes["axis"] = axis;
  const auto output = std::ranges::find(graph.outputs, node.outputs[0], &Port::name);
  return axis == -1 ||
         (output != graph.outputs.end() && output->shape && std::ssize(*output->shape) == axis + 1);
}

}  // namespace

std::optional<Graph> lower_opset(Graph graph) {
  Builder builder(graph);
  for (Node& node : builder.take_nodes()) {
    if (!lower(node, graph, builder)) return std::nullopt;
    graph.nodes.push_back(std::move(node));
  }
  graph.opset = kOldOpset;
  graph.ir_version = kOldIrVersion;
  prune(graph);
  return graph;
}

}  // namespace bitflock
