// Layers that a file spells in an unusual way, so that a runtime takes its quick kernels for them.
// Here the flag of weights sits on their DequantizeLinear.

#include <algorithm>

#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/flagged_layers.h"

namespace bitflock {
namespace {

// They end the names by which the spellings are found again.
constexpr std::string_view kStepsSuffix = "_steps";
constexpr std::string_view kProductSuffix = "_product";
constexpr std::string_view kPowersSuffix = "_powers";

// The initializer that a DequantizeLinear's codes are stored in, perhaps in four bits.
std::string stored_codes_of(const Node& dequantize, const Links& links) {
  const Node* widening = links.producer(dequantize.inputs[0]);
  return widening != nullptr && widening->has_input(0) ? widening->inputs[0] : dequantize.inputs[0];
}

// Runtimes fold a Cast and a Mul as they load the file, but would dequantize for each image.
void spell_float_weights(Node& node, const Links& links, Graph& graph, Builder& builder) {
  const at::Tensor& codes = graph.initializers.at(stored_codes_of(node, links));
  at::Tensor& scale = graph.initializers.at(node.inputs[1]);
  scale = along_axis(scale, codes, node.integer("axis", 0));
  std::string steps =
      builder.node("Cast", node.outputs[0] + std::string(kStepsSuffix), {node.inputs[0]},
                   {{"to", std::int64_t{onnx_type_of(at::kFloat)}}});
  // OpenVINO 2026 turns a 1x1 Conv with such weights into a MatMul, and fails if its input is a
  // part of a tensor. A Round changes no value, and hides the pattern.
  if (std::ranges::any_of(links.readers(node.outputs[0]), [&](const Node* layer) {
        const Node* source = links.producer(layer->inputs[0]);
        return source != nullptr && (source->outputs.size() > 1 || source->op == "Slice");
      }))
    steps = builder.node("Round", steps, {steps});
  node = {"Mul", node.name, {steps, node.inputs[1]}, node.outputs};
}

// ONNX Runtime's integer convolutions give only codes, but its integer Gemm gives floats. It keeps
// quantized maps with their channels last, so the Transposes cancel with its own.
void spell_product(Node& conv, const Links& links, Graph& graph, Builder& builder) {
  const Node& input = *links.producer(conv.inputs[0]);
  at::Tensor& weights =
      graph.initializers.at(stored_codes_of(*links.producer(conv.inputs[1]), links));
  weights = weights.reshape({weights.size(0), weights.size(1)});
  const std::string& base = conv.outputs[0];
  const auto numbers = [&](const Ints& values) {
    return builder.constant(base + "_sizes", int_tensor(values));
  };
  const std::string pixels =
      builder.node("Transpose", base + "_pixels", {input.inputs[0]}, {{"perm", Ints{0, 2, 3, 1}}});
  Names operands = input.inputs;
  operands[0] = builder.node("Reshape", base + "_rows", {pixels, numbers({-1, weights.size(1)})});
  conv.inputs[0] = builder.node(input.op, base + "_rows_d", operands);
  const std::string product = builder.node("Gemm", base + std::string(kProductSuffix), conv.inputs,
                                           {{"transB", std::int64_t{1}}});
  graph.nodes.back().name = conv.name;
  const auto fixed = conv.attribute<Ints>(kFixedSides, Ints{});
  const auto computed_sizes = [&] {
    const std::string sides = builder.node(
        "Slice", base + "_sides",
        {builder.node("Shape", base + "_shape", {pixels}), numbers({1}), numbers({3})});
    return builder.node("Concat", base + "_sizes",
                        {numbers({-1}), sides, numbers({weights.size(0)})},
                        {{"axis", std::int64_t{0}}});
  };
  const std::string sizes =
      fixed.size() == 2 ? numbers({-1, fixed[0], fixed[1], weights.size(0)}) : computed_sizes();
  conv = {"Transpose",
          "",
          {builder.node("Reshape", base + "_map", {product, sizes})},
          conv.outputs,
          {{"perm", Ints{0, 3, 1, 2}}}};
}

void spell_softmax(Node& node, Builder& builder) {
  const std::string& base = node.outputs[0];
  const std::string axes = builder.constant(base + "_axes", int_tensor({node.integer("axis", -1)}));
  const std::string peaks = builder.node("ReduceMax", base + "_peaks", {node.inputs[0], axes});
  const std::string powers =
      builder.node("Exp", base + std::string(kPowersSuffix),
                   {builder.node("Sub", base + "_below", {node.inputs[0], peaks})});
  node = {"Div",
          node.name,
          {powers, builder.node("ReduceSum", base + "_sums", {powers, axes})},
          node.outputs};
}

const Node* made_by(const Links& links, const Node* reader, std::size_t input,
                    std::string_view op) {
  const Node* node = reader != nullptr && reader->has_input(input)
                         ? links.producer(reader->inputs[input])
                         : nullptr;
  return node != nullptr && node->op == op && node->has_input(0) ? node : nullptr;
}

void flag_float_weights(Node& node, const Links& links, Graph& graph) {
  const Node* round = made_by(links, &node, 0, "Round");
  const Node* cast = made_by(links, round != nullptr ? round : &node, 0, "Cast");
  const at::Tensor scale = graph.constant(node, 1);
  if (cast == nullptr || cast->outputs[0] != node.outputs[0] + std::string(kStepsSuffix) ||
      !scale.defined() || !graph.initializers.contains(stored_codes_of(*cast, links)))
    return;
  const Ints sizes = scale.sizes().vec();
  const auto axis = std::ranges::max_element(sizes) - sizes.begin();
  graph.initializers[node.inputs[1]] = scale.squeeze();
  node = {"DequantizeLinear",
          node.name,
          {cast->inputs[0], node.inputs[1]},
          node.outputs,
          {{"axis", std::int64_t{axis}}, {kAsFloat, std::int64_t{1}}}};
}

void flag_softmax(Node& node, const Links& links, const Graph& graph) {
  const Node* below = made_by(links, made_by(links, &node, 0, "Exp"), 0, "Sub");
  const Node* sums = made_by(links, &node, 1, "ReduceSum");
  if (below == nullptr || sums == nullptr ||
      node.inputs[0] != node.outputs[0] + std::string(kPowersSuffix))
    return;
  const Ints axes = to_ints(graph.constant(*sums, 1));
  if (axes.size() == 1)
    node = {"Softmax",
            node.name,
            {below->inputs[0]},
            node.outputs,
            {{"axis", axes[0]}, {kAsSums, std::int64_t{1}}}};
}

void flag_product(Node& node, const Links& links, Graph& graph, Builder& builder) {
  const Node* product = made_by(links, made_by(links, &node, 0, "Reshape"), 0, "Gemm");
  const Node* input = made_by(links, product, 0, "DequantizeLinear");
  const Node* weights = made_by(links, product, 1, "DequantizeLinear");
  const Node* pixels = made_by(links, made_by(links, input, 0, "Reshape"), 0, "Transpose");
  if (pixels == nullptr || weights == nullptr ||
      product->outputs[0] != node.outputs[0] + std::string(kProductSuffix))
    return;
  const auto codes = graph.initializers.find(stored_codes_of(*weights, links));
  if (codes == graph.initializers.end() || codes->second.dim() < 2) return;
  codes->second = codes->second.reshape({codes->second.size(0), -1, 1, 1});
  std::ranges::find(graph.nodes, weights->outputs, &Node::outputs)->attributes[kAsProduct] =
      std::int64_t{1};
  Names operands = input->inputs;
  operands[0] = pixels->inputs[0];
  // Other readers of the codes may have one already.
  auto known = std::ranges::find_if(
      graph.nodes, [&](const Node& any) { return any.op == input->op && any.inputs == operands; });
  const Ints sizes = to_ints(graph.constant(*links.producer(node.inputs[0]), 1));
  node = {"Conv", product->name, product->inputs, node.outputs};
  if (sizes.size() == 4) node.attributes[kFixedSides] = Ints{sizes[1], sizes[2]};
  node.inputs[0] = known != graph.nodes.end()
                       ? known->outputs[0]
                       : builder.node(input->op, operands[0] + "_d", operands);
}

}  // namespace

Graph spell_flagged_layers(Graph graph) {
  const Graph flagged = graph;
  const Links links(flagged);
  Builder builder(graph);
  for (Node& node : builder.take_nodes()) {
    const Node* weights = made_by(links, &node, 1, "DequantizeLinear");
    node.attributes.erase(kAsProduct);
    if (node.op == "DequantizeLinear" && node.integer(kAsFloat, 0) != 0) {
      spell_float_weights(node, links, graph, builder);
    } else if (weights != nullptr && weights->integer(kAsProduct, 0) != 0) {
      spell_product(node, links, graph, builder);
    } else if (node.op == "Softmax" && node.integer(kAsSums, 0) != 0) {
      spell_softmax(node, builder);
    }
    node.attributes.erase(kFixedSides);
    graph.nodes.push_back(std::move(node));
  }
  prune(graph);
  return graph;
}

Graph flag_spelled_layers(Graph graph) {
  const Graph spelled = graph;
  const Links links(spelled);
  Builder builder(graph);
  for (Node& node : builder.take_nodes()) {
    if (node.op == "Div") flag_softmax(node, links, graph);
    if (node.op == "Mul") flag_float_weights(node, links, graph);
    if (node.op == "Transpose") flag_product(node, links, graph, builder);
    graph.nodes.push_back(std::move(node));
  }
  prune(graph);
  return graph;
}

}  // namespace bitflock
