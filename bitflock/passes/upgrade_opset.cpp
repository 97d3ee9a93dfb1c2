#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "bitflock/exec/traits.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/opsets.h"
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

  void require_upgradable(const Node& node) const {
    if (node.op == "GroupNormalization" && passes(21))
      throw InputError(
          "node '{}' is a GroupNormalization of opset 18, which ONNX has withdrawn; export the "
          "model with opset 17 or 21",
          node.label());
    if ((node.op == "Scan" && passes(9)) || (node.op == "DFT" && passes(20)))
      throw InputError(
          "node '{}' is a {}, whose meaning has changed since; export the model with opset 21",
          node.label(), node.op);
    // Before opset 14, further outputs meant training.
    if (node.op == "BatchNormalization" &&
        (node.integer("training_mode", 0) != 0 || node.outputs.size() > 1))
      throw InputError(
          "node '{}' is a BatchNormalization in training mode, which is not supported; export the "
          "model in eval mode, with do_constant_folding=False to keep such layers",
          node.label());
  }

  [[nodiscard]] const Node* maker_of(const std::string& tensor, std::string_view op) const {
    const auto found = std::ranges::find(graph_.nodes, Names{tensor}, &Node::outputs);
    return found != graph_.nodes.end() && found->op == op ? &*found : nullptr;
  }

  // What `at_file_opset` spelled out is one step again, so that it gets no quantizers inside.
  void restore_mish(Node& node) const {
    if (!node.has_input(1) || node.inputs[1] != node.outputs[0] + kMishSuffix) return;
    const Node* gate = maker_of(node.inputs[1], "Tanh");
    const Node* soft =
        gate != nullptr && gate->has_input(0) ? maker_of(gate->inputs[0], "Softplus") : nullptr;
    if (soft != nullptr && soft->inputs == Names{node.inputs[0]})
      node = {"Mish", node.name, soft->inputs, node.outputs};
  }

  void respell(Node& node) {
    require_upgradable(node);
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
    if (node.op == "BatchNormalization") {
      node.attributes.erase("spatial");
      node.attributes.erase("training_mode");
    }
    if (node.op == "Mul" && passes(18)) restore_mish(node);
    if (has_trait(node, kPools) && node.attribute<std::string>("auto_pad", "") == "VALID")
      node.attributes.erase("pads");  // runtimes pass them over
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

  // Opset 10 rounds up along the axes that shrink, and down along the others. A later Resize has
  // one rule for all, so it may take two.
  void round_up_where_shrinking(Node& node) {
    const std::string scales = node.inputs[2];
    at::Tensor known = graph_.constant(node, 2);
    if (const Node* constant = maker_of(scales, "Constant"))
      known = constant->attribute<at::Tensor>("value");
    if (known.defined() && (known >= 1).all().item<bool>()) return;
    Attributes shrinking = node.attributes;
    shrinking["nearest_mode"] = "ceil";
    if (known.defined() && (known <= 1).all().item<bool>()) {
      node.attributes = shrinking;
      return;
    }
    const std::string& base = node.outputs[0];
    const std::string one = builder_.constant(base + "_one", at::scalar_tensor(1.0F));
    const std::string down = builder_.node("Min", base + "_down", {scales, one});
    node.inputs[2] = builder_.node("Max", base + "_up", {scales, one});
    node.inputs[0] =
        builder_.node("Resize", base + "_shrunk", {node.inputs[0], "", down}, shrinking);
  }

  void upgrade_resize(Node& node) {
    const bool is_nearest = node.attribute<std::string>("mode", "nearest") == "nearest";
    if (passes(11) && node.has_input(1)) {
      const bool may_shrink = node.op == "Resize";
      node.op = "Resize";
      node.inputs.insert(node.inputs.begin() + 1, "");
      node.attributes["coordinate_transformation_mode"] = "asymmetric";
      node.attributes["nearest_mode"] = "floor";
      if (node.attribute<std::string>("mode", "") == "bilinear") node.attributes["mode"] = "linear";
      if (may_shrink && is_nearest) round_up_where_shrinking(node);
    }
    // TensorFlow's rule rounds down what lies half an element further on.
    if (is_nearest &&
        node.attribute<std::string>("coordinate_transformation_mode", "") ==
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

// The zero point has the codes' type. Without one, they are bytes unless they are stored.
bool may_have_more_codes(const Node& node, const Graph& graph) {
  const at::Tensor codes = graph.constant(node, node.has_input(2) ? 2 : 0);
  if (!codes.defined()) return node.has_input(2);
  return is_four_bit(codes.scalar_type()) || codes.scalar_type() == at::kShort ||
         codes.scalar_type() == at::kUInt16;
}

}  // namespace

Graph upgrade_opset(Graph graph, std::int64_t opset) {
  // ONNX Runtime's own Q/DQ operators had the codes that ONNX's took up later.
  for (Node& node : graph.nodes) {
    if (!node.is_any_of({"com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"}))
      continue;
    node.op.erase(0, node.op.rfind('.') + 1);
    if (may_have_more_codes(node, graph)) opset = std::max(opset, kMoreCodesOpset);
  }
  Upgrader(graph, graph.opset, opset).run();
  prune(graph);
  const std::int64_t format = opset < kMoreCodesOpset ? kWorkingIrVersion : kMoreCodesIrVersion;
  graph.ir_version = graph.opset <= opset ? format : std::max(graph.ir_version, format);
  graph.opset = std::max(graph.opset, opset);
  return graph;
}

}  // namespace bitflock
