// Functions of each value. Exporters spell them in many ways, so they are told by their values.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/linspace.h>

#include <ranges>

#include "bitflock/targets/litert/kernels.h"
#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {
namespace {

struct Function {
  enum class Kind : std::uint8_t {
    builtin,
    hard_sigmoid,  // slope * x + offset, within 0 and 1
    float_builtin,
    other
  };

  Kind kind = Kind::other;
  Builtin builtin{};
  Options options;
  double slope = 0;
  double offset = 0;

  static Function of(const Formula& formula);
};

Function Function::of(const Formula& formula) {
  constexpr std::int64_t kPoints = 2049;
  const at::Tensor x = at::linspace(-8, 8, kPoints).sinh() / 4;  // up to 372, and dense near 0
  const at::Tensor y = formula(x);
  const auto is = [&](const at::Tensor& values) { return y.allclose(values, 2e-5, 2e-5, true); };
  const auto near = [&](std::int64_t steps) { return kPoints / 2 + steps; };
  const auto offset = y[near(0)].item<double>();
  const double slope = (offset - y[near(-128)].item<double>()) / -x[near(-128)].item<double>();

  if (is(x.sigmoid())) return {Kind::builtin, kLogistic};
  if (is(x.tanh())) return {Kind::builtin, kTanh};
  if (is(at::hardswish(x))) return {Kind::builtin, kHardSwish};
  if (is(at::gelu(x))) return {Kind::builtin, kGelu, {Flag{0}}};
  if (is(at::gelu(x, "tanh"))) return {Kind::builtin, kGelu, {Flag{1}}};
  if (slope > 0 && slope < 1 && is(at::leaky_relu(x, slope)))
    return {Kind::builtin, kLeakyRelu, {static_cast<float>(slope)}};
  if (slope > 0 && is((slope * x + offset).clamp(0, 1)))
    return {.kind = Kind::hard_sigmoid, .slope = slope, .offset = offset};
  for (const auto& [builtin, values] : {std::pair(kAbs, x.abs()),
                                        {kCos, x.cos()},
                                        {kElu, at::elu(x)},
                                        {kExp, x.exp()},
                                        {kFloor, x.floor()},
                                        {kLog, x.log()},
                                        {kNeg, -x},
                                        {kSin, x.sin()},
                                        {kSqrt, x.sqrt()}}) {
    if (is(values)) return {Kind::float_builtin, builtin};
  }
  return {};
}

// Whether integer kernels of its own run the node.
bool stands_alone(const Node* node) {
  return node->is_any_of({"Add", "Clip", "Div", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu",
                          "Max", "Min", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"});
}

// The sum saturates where the result does, so that this rounds only once.
Placed ramp(Network& network, const Placed& input, double slope, double offset,
            const Coding& coding) {
  Coding stretched = coding;
  stretched.scale /= static_cast<float>(slope);
  const Placed sum = network.combine(kAdd, input, offset / slope, stretched);
  return network.combine(kMul, network.clamped(sum, {0, static_cast<float>(1 / slope)}), slope,
                         coding);
}

Placed looked_up(Network& network, const Placed& input, const Formula& formula,
                 const Coding& coding) {
  const Coding given = network.coding(input.id);
  const std::int64_t lowest = given.type == at::kShort ? INT16_MIN : INT8_MIN;
  const at::Tensor values =
      (at::arange(lowest, -lowest, at::kFloat) - given.zero_point) * given.scale;
  const Id table = network.constant(formula(values).nan_to_num(), coding);
  const Placed places = network.combine(kAdd, network.map(kCast, input, {at::kInt}),
                                        static_cast<double>(-lowest), {at::kInt});
  return {network.add(kGather, {table, places.id}, network.shape(input.id), coding), input.order};
}

void lower_curve(Lowering& lowering, const Curve& curve) {
  using enum Function::Kind;
  Network& network = lowering.network();
  const Formula formula = curve.formula(lowering.graph());
  const Function function = Function::of(formula);
  const Ending ending = lowering.ending(curve.output(), {curve.input});
  Coding coding = ending.coding;
  if (coding.is_codes() && (function.kind == other || function.kind == float_builtin)) {
    lowering.finish(looked_up(network, lowering.value(curve.input), formula, coding), ending);
    return;
  }
  if (function.kind == other) refuse(*curve.nodes[0], "LiteRT lacks this function in float");
  const Placed input = lowering.operand(curve.input, ending);
  const bool is_wide = coding.type == at::kShort;
  if (function.kind == hard_sigmoid) {
    lowering.finish(ramp(network, input, function.slope, function.offset, coding), ending);
  } else if (function.builtin == kHardSwish && is_wide) {
    const Placed gate = ramp(network, input, 1.0 / 6, 0.5, {coding.type, 1.0F / INT16_MAX});
    lowering.finish(
        {network.add(kMul, {input.id, gate.id}, network.shape(input.id), coding), input.order},
        ending);
  } else {
    if (function.builtin == kLogistic || function.builtin == kTanh)
      coding = fixed_coding(function.builtin == kTanh, coding);
    lowering.finish(network.map(function.builtin, input, coding, function.options), ending);
  }
}

}  // namespace

std::optional<Curve> whole_activation(const Graph& graph, const Links& links,
                                      const std::string& tensor) {
  std::vector<Curve> all = Curve::all_after(graph, links, tensor);
  std::erase_if(all, [](const Curve& curve) { return curve.nodes.size() < 2; });
  for (const Curve& curve : all | std::views::reverse) {
    // A rectifier at its start belongs to the layer before.
    if (has_trait(*curve.nodes[0], kRectifier)) break;
    const Function::Kind kind = Function::of(curve.formula(graph)).kind;
    if (kind == Function::Kind::builtin || kind == Function::Kind::hard_sigmoid) return curve;
  }
  const auto needs_table = [](const Curve& curve) {
    return !has_trait(*curve.nodes[0], kRectifier) &&
           !std::ranges::all_of(curve.nodes, stands_alone);
  };
  return !all.empty() && needs_table(all.back()) ? std::optional(all.back()) : std::nullopt;
}

bool is_gelu(const Graph& graph, const Curve& curve) {
  return Function::of(curve.formula(graph)).builtin == kGelu;
}

bool lower_activation(Lowering& lowering, const Node& node) {
  const Graph& graph = lowering.graph();
  const auto input = std::ranges::find_if_not(
      node.inputs, [&](const std::string& name) { return lowering.is_constant(name); });
  if (has_trait(node, kUnary | kBinary) && lowering.example(*input).is_floating_point()) {
    const std::optional<Curve> whole = whole_activation(graph, lowering.links(), *input);
    // In float, only LiteRT's own functions gain from that.
    if (whole && whole->nodes[0] == &node &&
        (lowering.ending(whole->output(), {*input}).coding.is_codes() ||
         Function::of(whole->formula(graph)).kind != Function::Kind::other)) {
      lower_curve(lowering, *whole);
      return true;
    }
  }
  if (rule_for(node) != nullptr) return false;
  if (!lowering.example(*input).is_floating_point()) refuse(node, "its input is not float");
  lower_curve(lowering, {*input, {&node}});
  return true;
}

}  // namespace bitflock::litert
