// ONNX Runtime saves an optimized model with operators of its own, which stand for standard ones.

#include <ATen/ops/scalar_tensor.h>

#include <numbers>

#include "bitflock/graph/builder.h"
#include "bitflock/graph/opsets.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

class Unfuser {
 public:
  explicit Unfuser(Graph& graph) : graph_(graph), builder_(graph) {}

  void run() {
    constexpr std::string_view kDomain = "com.microsoft.";
    static const std::map<std::string, bool (Unfuser::*)(const Node&)> spellings = {
        {"BiasGelu", &Unfuser::gelu},       {"FastGelu", &Unfuser::gelu},
        {"FusedConv", &Unfuser::conv},      {"FusedGemm", &Unfuser::gemm},
        {"FusedMatMul", &Unfuser::product}, {"Gelu", &Unfuser::gelu},
        {"QuickGelu", &Unfuser::swish},     {"SkipLayerNormalization", &Unfuser::skip_norm}};
    for (const Node& node : builder_.take_nodes()) {
      const auto found = node.op.starts_with(kDomain) && node.has_input(0)
                             ? spellings.find(node.op.substr(kDomain.size()))
                             : spellings.end();
      base_ = node.outputs[0];
      if (found != spellings.end() && (this->*found->second)(node)) {
        graph_.nodes.back().outputs = {base_};
      } else {
        graph_.nodes.push_back(node);
      }
    }
  }

 private:
  std::string add(std::string_view op, Names inputs, Attributes attributes = {}) {
    return builder_.node(op, fmt::format("{}_{}", base_, op), std::move(inputs),
                         std::move(attributes));
  }
  std::string number(double value) {
    return builder_.constant(base_ + "_number", at::scalar_tensor(value));
  }

  std::string layer(std::string_view op, Node node) {
    std::erase_if(node.attributes,
                  [](const auto& entry) { return entry.first.starts_with("activation"); });
    node.inputs.resize(node.has_input(2) ? 3 : 2);
    std::string result = add(op, node.inputs, node.attributes);
    graph_.nodes.back().name = node.name;
    return result;
  }

  bool conv(const Node& node) {
    std::string sums = layer("Conv", node);
    if (node.has_input(3)) sums = add("Add", {sums, node.inputs[3]});
    const auto op = node.attribute<std::string>("activation", "Identity");
    const auto given =
        node.attribute<std::vector<float>>("activation_params", std::vector<float>{});
    if (op == "Clip" && given.size() == 2) {
      add(op, {sums, number(given[0]), number(given[1])});
      return true;
    }
    Attributes attributes;
    for (std::size_t i = 0; i < given.size(); ++i) attributes[i == 0 ? "alpha" : "beta"] = given[i];
    add(op, {sums}, attributes);
    return true;
  }

  bool gemm(const Node& node) {
    Attributes attributes;
    for (const std::string key : {"alpha", "beta", "gamma"}) {
      if (node.attributes.contains("activation_" + key))
        attributes[key] = node.attribute<float>("activation_" + key);
    }
    add(node.attribute<std::string>("activation", "Identity"), {layer("Gemm", node)}, attributes);
    return true;
  }

  // An Einsum turns the last two axes of a tensor of any rank.
  bool product(const Node& node) {
    if (!node.has_input(1) || node.integer("transBatchA", 0) + node.integer("transBatchB", 0) != 0)
      return false;
    const auto operand = [&](std::size_t input, const char* turned) {
      return node.integer(turned, 0) == 0
                 ? node.inputs[input]
                 : add("Einsum", {node.inputs[input]}, {{"equation", "...ij->...ji"}});
    };
    const std::string sums =
        layer("MatMul", {"", node.name, {operand(0, "transA"), operand(1, "transB")}});
    if (const auto alpha = node.attribute<float>("alpha", 1); alpha != 1)
      add("Mul", {sums, number(alpha)});
    return true;
  }

  bool swish(const Node& node) {
    const std::string& x = node.inputs[0];
    const auto alpha = node.attribute<float>("alpha", 1.702F);
    add("Mul", {x, add("Sigmoid", {alpha == 1 ? x : add("Mul", {x, number(alpha)})})});
    return true;
  }

  // As exporters spell it, which runtimes fuse again.
  bool gelu(const Node& node) {
    const std::string x =
        node.has_input(1) ? add("Add", {node.inputs[0], node.inputs[1]}) : node.inputs[0];
    std::string gate;
    if (node.op.ends_with("FastGelu")) {
      const std::string cube = add("Mul", {add("Pow", {x, number(3)}), number(0.044715)});
      gate = add("Tanh",
                 {add("Mul", {add("Add", {x, cube}), number(std::sqrt(2 / std::numbers::pi))})});
    } else {
      gate = add("Erf", {add("Div", {x, number(std::numbers::sqrt2)})});
    }
    add("Mul", {add("Mul", {x, add("Add", {gate, number(1)})}), number(0.5)});
    return true;
  }

  // Its second and third outputs are for training, and its fourth is the sum.
  bool skip_norm(const Node& node) {
    const std::size_t outputs = node.outputs.size();
    if (!node.has_input(2) ||
        (outputs > 1 && node.outputs != Names{base_, "", "", node.outputs.back()}))
      return false;
    std::string sum = node.inputs[0];
    if (node.has_input(4)) sum = add("Add", {sum, node.inputs[4]});
    sum = add("Add", {sum, node.inputs[1]});
    if (outputs > 1) sum = graph_.nodes.back().outputs[0] = node.outputs.back();
    Names inputs = {sum, node.inputs[2]};
    if (node.has_input(3)) inputs.push_back(node.inputs[3]);
    add("LayerNormalization", inputs, {{"epsilon", node.attribute<float>("epsilon", 1e-12F)}});
    return true;
  }

  Graph& graph_;
  Builder builder_;
  std::string base_;  // the output of the node at hand
};

}  // namespace

Graph unfuse(Graph graph) {
  Unfuser(graph).run();
  // ONNX Runtime has had this operator in every opset.
  constexpr std::int64_t kLayerNormOpset = 17;
  if (graph.uses("LayerNormalization")) raise_file_opset(graph, kLayerNormOpset);
  return graph;
}

}  // namespace bitflock
