#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "bitflock/graph/builder.h"
#include "bitflock/passes/moved_attributes.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

at::Tensor as_tensor(const Node& node, const std::string& key) {
  const Attribute& value = node.attributes.at(key);
  if (const auto* real = std::get_if<float>(&value)) return at::scalar_tensor(*real);
  if (const auto* reals = std::get_if<std::vector<float>>(&value)) return at::tensor(*reals);
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return int_tensor({*whole});
  return int_tensor(node.attribute<Ints>(key));
}

// The ranks that can be told without running the graph.
std::map<std::string, std::int64_t> known_ranks(const Graph& graph) {
  std::map<std::string, std::int64_t> ranks;
  for (const Port& output : graph.outputs) {
    if (output.shape) ranks[output.name] = std::ssize(*output.shape);
  }
  for (const Node& node : graph.nodes) {
    if (node.op == "Gemm" || node.op == "Flatten") ranks[node.outputs[0]] = 2;
    const at::Tensor sizes = graph.constant(node, 1);
    if (node.op == "Reshape" && sizes.defined()) ranks[node.outputs[0]] = sizes.numel();
    if (node.op == "Transpose" && node.attributes.contains("perm"))
      ranks[node.outputs[0]] = std::ssize(node.attribute<Ints>("perm"));
  }
  for (const Node& node : graph.nodes) {
    if (node.op == "Identity" && node.has_input(0) && ranks.contains(node.outputs[0])) {
      ranks[node.inputs[0]] = ranks[node.outputs[0]];
    }
  }
  return ranks;
}

class Upgrader {
 public:
  Upgrader(Graph& graph, std::int64_t from, std::int64_t to)
      : graph_(graph), ranks_(known_ranks(graph)), builder_(graph), from_(from), to_(to) {}

  void run() {
    for (Node& node : builder_.take_nodes()) {
      rewrite_bodies(node, [&](Graph body) {
        Upgrader(body, from_, to_).run();
        return body;
      });
      for (const MovedAttributes& moved : kMovedAttributes) {
        if (node.op == moved.op && passes(moved.since)) move_to_inputs(node, moved);
      }
      respell(node);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  [[nodiscard]] bool passes(std::int64_t opset) const { return from_ < opset && opset <= to_; }

  void move_to_inputs(Node& node, const MovedAttributes& moved) {
    for (std::size_t i = 0; i < moved.attributes.size(); ++i) {
      const std::string key(moved.attributes[i]);
      if (!node.attributes.contains(key)) continue;
      node.inputs.resize(i + 1);
      node.inputs.push_back(
          builder_.constant(fmt::format("{}_{}", node.outputs[0], key), as_tensor(node, key)));
      node.attributes.erase(key);
    }
  }

  void respell(Node& node) {
    if (node.is_any_of({"Softmax", "LogSoftmax", "Hardmax"}) && passes(13)) upgrade_softmax(node);
    if (node.is_any_of({"Upsample", "Resize"})) upgrade_resize(node);
    if (node.op == "Scatter") node.op = "ScatterElements";
    if (node.op == "Split" && passes(18) && !node.has_input(1))
      node.attributes["num_outputs"] = std::ssize(node.outputs);
    if (node.op == "RoiAlign" && passes(16))
      node.attributes["coordinate_transformation_mode"] = "output_half_pixel";
    if (node.op == "GridSample" && passes(20)) {
      const auto mode = node.attribute<std::string>("mode", "bilinear");
      node.attributes["mode"] = mode.substr(mode.starts_with("bi") ? 2 : 0);
    }
    if (node.op == "GroupNormalization" && passes(21))
      throw InputError(
          "node '{}' is a GroupNormalization of opset 18, which ONNX has withdrawn; export the "
          "model with opset 17 or 21",
          node.label());
    if (node.op == "BatchNormalization") {
      node.attributes.erase("spatial");
      node.attributes.erase("training_mode");
      node.outputs.resize(1);
    }
    if (node.op == "Dropout")
      node = {"Identity", node.name, {node.inputs.at(0)}, {node.outputs[0]}};
  }

  // Before opset 13, it took all axes from `axis` on as one.
  void upgrade_softmax(Node& node) {
    const std::int64_t axis = node.integer("axis", 1);
    node.attributes["axis"] = axis;
    const auto is_last_of = [&](const std::string& name) {
      return ranks_.contains(name) && ranks_.at(name) == axis + 1;
    };
    if (axis == -1 || is_last_of(node.inputs.at(0)) || is_last_of(node.outputs[0])) return;
    const std::string& base = node.outputs[0];
    const std::string rows =
        builder_.node("Flatten", base + "_rows", node.inputs, {{"axis", axis}});
    node.inputs = {builder_.node(node.op, base + "_flat", {rows}),
                   builder_.node("Shape", base + "_shape", node.inputs)};
    node.op = "Reshape";
    node.attributes.clear();
  }

  void upgrade_resize(Node& node) {
    if (passes(11) && node.has_input(1)) {
      node.op = "Resize";
      node.inputs.insert(node.inputs.begin() + 1, "");
      node.attributes["coordinate_transformation_mode"] = "asymmetric";
      node.attributes["nearest_mode"] = "floor";
      if (node.attribute<std::string>("mode", "") == "bilinear") node.attributes["mode"] = "linear";
    }
    // TensorFlow's rule rounds down what lies half an element further on.
    if (node.attribute<std::string>("coordinate_transformation_mode", "") ==
            "tf_half_pixel_for_nn" &&
        node.attribute<std::string>("nearest_mode", "") == "floor") {
      node.attributes["coordinate_transformation_mode"] = "half_pixel";
      node.attributes["nearest_mode"] = "round_prefer_ceil";
    }
    if (passes(13) && node.has_input(3)) node.inputs[2].clear();  // it had to be an empty tensor
  }

  Graph& graph_;
  std::map<std::string, std::int64_t> ranks_;
  Builder builder_;
  std::int64_t from_;
  std::int64_t to_;
};

}  // namespace

Graph upgrade_opset(Graph graph, std::int64_t opset) {
  // ONNX Runtime's own Q/DQ operators had the codes that ONNX's took up later.
  for (Node& node : graph.nodes) {
    if (!node.is_any_of({"com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"}))
      continue;
    node.op.erase(0, node.op.rfind('.') + 1);
    opset = std::max(opset, kMoreCodesOpset);
  }
  Upgrader(graph, graph.opset, opset).run();
  const std::int64_t format = opset < kMoreCodesOpset ? kWorkingIrVersion : kMoreCodesIrVersion;
  graph.ir_version = graph.opset <= opset ? format : std::max(graph.ir_version, format);
  graph.opset = std::max(graph.opset, opset);
  return graph;
}

}  // namespace bitflock
