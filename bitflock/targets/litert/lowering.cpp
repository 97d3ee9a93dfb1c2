#include "bitflock/targets/litert/lowering.h"

#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"

namespace bitflock::litert {
namespace {

void require_rules(const Graph& graph, const Flow& flow) {
  std::map<std::string, std::string> lacking;
  for (const Node& node : graph.nodes) {
    if (flow.has_values_of_input(node.outputs[0]) && rule_for(node) == nullptr &&
        !has_trait(node, kUnary) && node.op != kQuantizer)
      lacking.emplace(node.op, node.label());
  }
  if (lacking.empty()) return;
  Names entries;
  for (const auto& [op, node] : lacking) entries.push_back(fmt::format("{} (node '{}')", op, node));
  throw InputError("quant.target=litert cannot write {}; export the model without {}",
                   fmt::join(entries, ", "), entries.size() > 1 ? "them" : "it");
}

// Whole numbers take 32 bits, which all of LiteRT's kernels have.
Coding plain_coding(const at::Tensor& tensor) {
  return {tensor.scalar_type() == at::kLong ? at::kInt : tensor.scalar_type()};
}

Coding coding_of(const Graph& graph, const Node& quantizer) {
  const QuantizerSpec spec = QuantizerSpec::of(quantizer);
  const at::Tensor scale = graph.constant(quantizer, 1);
  if (scale.numel() == 1 && spec.high - spec.low == UINT8_MAX)
    return {at::kChar, scale.item<float>(), spec.zero_point - spec.low + INT8_MIN};
  if (scale.numel() == 1 && spec == QuantizerSpec{INT16_MIN, INT16_MAX})
    return {at::kShort, scale.item<float>()};
  throw InputError(
      "quant.target=litert cannot write the codes of '{}': an activation has one scale, and 8 bits "
      "or 16 around zero; give the float model",
      quantizer.inputs[0]);
}

}  // namespace

void refuse(const Node& node, std::string_view reason) {
  throw InputError("quant.target=litert cannot write node '{}' ({}): {}", node.label(), node.op,
                   reason);
}

const Rule* rule_for(const Node& node) {
  static const std::vector<Rule> rules = [] {
    std::vector<Rule> all;
    for (const auto part :
         {arithmetic_rules, layer_rules, move_rules, reduction_rules, window_rules})
      std::ranges::copy(part(), std::back_inserter(all));
    return all;
  }();
  const auto found = std::ranges::find(rules, node.op, &Rule::op);
  return found == rules.end() ? nullptr : &*found;
}

Flag Ending::fuse() {
  constexpr float kSix = 6;
  if (bounds.floor != 0) return kNoActivation;
  bounds.floor = -INFINITY;
  if (bounds.ceiling != kSix) return kFusedRelu;
  bounds.ceiling = INFINITY;
  return kFusedRelu6;
}

Lowering::Lowering(const Graph& graph, Network& network)
    : graph_(graph), links_(graph), flow_(graph), network_(network), examples_(graph.initializers) {
  require_rules(graph, flow_);
  const auto stand_in = [](at::IntArrayRef own, at::ScalarType type) {
    return at::zeros({}, type).expand(own);
  };
  for (const Port& input : graph.inputs) {
    Ints own;
    for (const Dimension& axis : input.shape.value_or(std::vector<Dimension>{}))
      own.push_back(axis.size);
    examples_[input.name] = stand_in(own, input.type);
  }
  for (const Node& node : graph.nodes) {
    const Tensors inputs = examples(node);
    const bool keeps_sizes = !is_constant(node.outputs[0]) && node.op == kQuantizer;
    const Tensors results = keeps_sizes ? inputs : run_node({node, inputs});
    for (std::size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i) {
      examples_[node.outputs[i]] = is_constant(node.outputs[i])
                                       ? results[i]
                                       : stand_in(results[i].sizes(), results[i].scalar_type());
    }
  }
}

void Lowering::run() {
  TensorSet waiting;  // the inner results of what was written in one go have no values
  for (const Node& node : graph_.nodes) {
    const std::string& result = node.outputs[0];
    const auto is_missing = [&](const std::string& name) { return waiting.contains(name); };
    if (is_constant(result) || has(result)) continue;
    network_.stem = result;
    if (std::ranges::any_of(node.inputs, is_missing)) {
      // It is part of an earlier node, too.
    } else if (node.op == kQuantizer) {
      set(result, network_.as(value(node.inputs[0]), coding_of(graph_, node)));
    } else if (!lower_activation(*this, node) && !lower_affine(*this, node)) {
      rule_for(node)->lower(*this, node);
    }
    if (!has(result)) waiting.insert(result);
  }
}

const at::Tensor& Lowering::example(const std::string& name) const { return examples_.at(name); }

at::Tensor Lowering::constant(const Node& node, std::size_t input) const {
  if (!node.has_input(input)) return {};
  if (!is_constant(node.inputs[input]))
    refuse(node, fmt::format("its input '{}' is no constant", node.inputs[input]));
  return example(node.inputs[input]);
}

std::string Lowering::with_constant(const at::Tensor& values) {
  std::string name = "constant";
  while (examples_.contains(name)) name += '_';
  examples_[name] = values;
  return name;
}

Tensors Lowering::examples(const Node& node) const {
  Tensors inputs;
  for (const std::string& name : node.inputs)
    inputs.push_back(name.empty() ? at::Tensor() : example(name));
  return inputs;
}

Placed Lowering::value(const std::string& name) {
  if (is_constant(name) && !has(name))
    set(name, {network_.constant(example(name), plain_coding(example(name))),
               counting(example(name).dim())});
  if (!has(name))
    refuse(*links_.producer(name), fmt::format("LiteRT does not give its result '{}'", name));
  return values_.at(name);
}

Coding Lowering::coding_after(const std::string& name) const {
  const auto& readers = links_.readers(name);
  const auto quantizer = std::ranges::find(readers, kQuantizer, &Node::op);
  return quantizer == readers.end() ? plain_coding(example(name)) : coding_of(graph_, **quantizer);
}

Ending Lowering::ending(const std::string& result, const Names& operands) {
  const Node* next = links_.sole_reader(result);
  const std::optional<Bounds> bounds = bounds_of(graph_, next);
  Ending own = bounds ? Ending{next->outputs[0], *bounds} : Ending{result};
  own.coding = coding_after(own.output);
  for (const std::string& name : operands) {
    if (is_constant(name)) continue;
    const Coding given = network_.coding(value(name).id);
    if (given.type != at::kChar) own.coding = own.coding.widened(given.type);
  }
  return own;
}

Placed Lowering::operand(const std::string& name, const Ending& ending) {
  const Placed own = value(name);
  return network_.as(own, network_.coding(own.id).widened(ending.coding.type));
}

Placed Lowering::with_rank(const std::string& name, std::size_t rank) {
  Ints own = sizes(name);
  own.insert(own.begin(), rank - own.size(), 1);
  return network_.reshaped(value(name), own);
}

Id Lowering::aligned(const std::string& name, const Ints& order, const Ending& ending,
                     bool shares_scale) {
  if (is_constant(name)) {
    at::Tensor values = example(name);
    while (values.dim() < std::ssize(order)) values = values.unsqueeze(0);
    return network_.constant(values.permute(order),
                             shares_scale ? ending.coding : coding_for(values, ending.coding));
  }
  const Placed own = network_.in_order(with_rank(name, order.size()), order);
  const Coding wide = network_.coding(own.id).widened(ending.coding.type);
  return network_.as(own, shares_scale ? ending.coding : wide).id;
}

Ints Lowering::leading_order(const Names& operands, std::size_t rank) {
  const auto weight = [&](const std::string& name) {
    return is_constant(name) ? -1 : example(name).numel();
  };
  return with_rank(std::ranges::max(operands, {}, weight), rank).order;
}

void Lowering::finish(const Placed& result, const Ending& ending) {
  set(ending.output, network_.clamped(result, ending.bounds));
}

}  // namespace bitflock::litert
