#include "bitflock/quant/timetable.h"

#include "bitflock/exec/curves.h"
#include "bitflock/quant/placement.h"

namespace bitflock {
namespace {

constexpr MinCut::Choice kYes = MinCut::kYes;
constexpr MinCut::Choice kNo = MinCut::kNo;

std::string kind_name(StepKind kind, const Node& node) {
  switch (kind) {
    case StepKind::quantize:
    case StepKind::dequantize:
      return "quantizing and dequantizing";
    case StepKind::transpose:
      return "changes of layout";
    case StepKind::depthwise:
    case StepKind::odd_depthwise:
      return "depthwise Conv";
    case StepKind::swish:
      return "SiLU and GELU";
    default:
      return node.op;
  }
}

}  // namespace

Timetable::Timetable(const Graph& graph, Sizes sizes, const Target& target)
    : graph_(graph), sizes_(std::move(sizes)), target_(target) {
  for (const Node* layer : quantizable_layers(graph)) layers_.insert(layer);
  add_choices();
  for (const Node& node : graph.nodes) {
    if (sizes_.tensors.contains(node.outputs[0])) charge_node(node);
  }
  for (const auto& [tensor, own] : sizes_.tensors) {
    charge_conversions(tensor);
    if (own.size() == 4 && has_integer_arithmetic_) charge_layouts(tensor);
  }
}

bool Timetable::may_give_floats(const Node& layer) const {
  return target_.results == Target::Results::none || !has_trait(layer, kConvolves) ||
         is_pointwise(layer, graph_.constant(layer, 1).sizes());
}

bool Timetable::gives_codes(const Node& node) const {
  const Node* source = has_trait(node, kRectifier) ? links_.producer(node.inputs[0]) : nullptr;
  const Node& maker = source != nullptr ? *source : node;
  return !layers_.contains(&maker) || !may_give_floats(maker);
}

// The arithmetic after a model's last layers stays float.
bool Timetable::can_be_integer(const Node& node) const {
  if (!sizes_.tensors.contains(node.outputs[0])) return false;
  const bool leads_on = before_layers_.contains(node.outputs[0]);
  if (layers_.contains(&node)) return may_give_floats(node) || (node.op == "Conv" && leads_on);
  if (!leads_on || (std::ranges::count(target_.integer_operators, node.op) == 0 &&
                    std::ranges::count(target_.optional_operators, node.op) == 0))
    return false;
  if (has_trait(node, kGivesPlacesToo) && node.outputs.size() > 1) return false;
  if (has_trait(node, kMovesValues | kRelays))
    return keeps_values(graph_, node) && sizes_.tensors.contains(node.inputs[0]);
  return std::ranges::all_of(node.inputs,
                             [&](const auto& input) { return sizes_.tensors.contains(input); });
}

Timetable::Choice Timetable::choice_of(const Node* node) const {
  return is_integer_.contains(node) ? is_integer_.at(node) : kNo;
}

void Timetable::add_choices() {
  for (const Node& node : graph_.nodes) {
    const Node* source = node.has_input(0) ? links_.producer(node.inputs[0]) : nullptr;
    if (fused_.contains(&node)) continue;
    if (source != nullptr && after_activation(links_, node.inputs[0]) == node.outputs[0]) {
      if (is_integer_.contains(source) && !keeps_values(graph_, *source) &&
          !has_trait(*source, kRectifier))
        is_integer_[&node] = choice_of(source);
    } else if (can_be_integer(node)) {
      is_integer_[&node] = rules_.add_choice();
    }
    fuse_curve_after(node.outputs[0]);
  }
}

void Timetable::fuse_curve_after(const std::string& tensor) {
  std::optional<Curve> curve = Curve::after(graph_, links_, tensor);
  // A quantizer in another tool's manner may have left a Clip at its end.
  if (curve && has_trait(*curve->nodes.back(), kRectifier)) curve->nodes.pop_back();
  if (!curve || links_.readers(tensor).size() < 2 ||
      std::ranges::none_of(curve->nodes,
                           [](const Node* part) { return part->is_any_of({"Erf", "Sigmoid"}); }))
    return;
  const bool is_candidate =
      std::ranges::all_of(curve->nodes, [&](const Node* part) { return can_be_integer(*part); });
  const Choice shared = is_candidate ? rules_.add_choice() : kNo;
  for (const Node* part : curve->nodes) {
    fused_.insert(part);
    if (is_candidate) is_integer_[part] = shared;
  }
}

void Timetable::charge_node(const Node& node) {
  const auto [kind, work] = work_of(node, graph_, sizes_);
  const Choice integer = choice_of(&node);
  if (!has_trait(node, kRectifier)) charges_.push_back({integer, kNo, kind, work, true, &node});

  // A float convolution takes in the Add and the activation that follow it.
  const Node* host = nullptr;
  for (const std::string& input : node.inputs) {
    const Node* source = links_.producer(input);
    if (source != nullptr && source->op == "Add" && has_trait(node, kUnary))
      source = links_.producer(source->inputs[0]);
    if (source != nullptr && source->op == "Conv" &&
        (has_trait(node, kUnary) || node.op == "Add" || fused_.contains(&node)))
      host = source;
  }
  if (host != nullptr && !has_integer_arithmetic_) return;
  const auto charge = [&](Choice when, StepKind as, double times) {
    Work own = work;
    own.outputs *= times;
    charges_.push_back({when, integer, as, own, false, &node});
  };
  constexpr double kErfAgainstSigmoid = 3;
  if (fused_.contains(&node) || node.op == "Gelu") {
    if (node.is_any_of({"Erf", "Gelu", "Sigmoid"}))
      charge(kYes, StepKind::swish, node.op == "Sigmoid" ? 1 : kErfAgainstSigmoid);
  } else if (host != nullptr && links_.sole_reader(host->outputs[0]) != nullptr) {
    charge(choice_of(host), kind, 1);
    if (kind == StepKind::curve) charge(kYes, StepKind::add, 0.5);
  } else {
    charge(kYes, kind, 1);
  }
}

void Timetable::charge_conversions(const std::string& tensor) {
  const Node* maker = links_.producer(tensor);
  const Choice made = choice_of(maker);
  std::vector<const Node*> readers = links_.readers(tensor);
  std::erase_if(readers, [](const Node* reader) { return has_trait(*reader, kReadsOnlyShape); });
  if (readers.size() == 1 && has_trait(*readers[0], kRectifier) && choice_of(readers[0]) == made)
    return;

  const Choice quantized = rules_.add_choice();
  const bool is_rigid = made != kNo && gives_codes(*maker);
  roundings_[tensor] = {quantized, made != kNo && keeps_values(graph_, *maker) ? made : kNo};
  if (is_rigid) rules_.imply(made, quantized);
  const Choice all_take_codes = rules_.add_choice();
  for (const Node* reader : readers) {
    rules_.imply(choice_of(reader), quantized);
    rules_.imply(all_take_codes, choice_of(reader));
  }
  if (readers.empty() || !has_integer_arithmetic_) return;

  const Work work{.outputs = sizes_.count(tensor)};
  const Node* node = maker != nullptr ? maker : readers[0];
  const bool makes_map = made != kNo && (is_rigid || sizes_[tensor].size() == 4);
  charges_.push_back({quantized, makes_map ? made : kNo, StepKind::quantize, work, false, node});
  if (is_rigid) {
    charges_.push_back({made, all_take_codes, StepKind::dequantize, work, false, node});
    if (readers.size() > 1)
      charges_.push_back({made, all_take_codes, StepKind::add, work, false, node});
  } else if (makes_map) {  // as a product, it has more nodes, and writes four times the bytes
    charges_.push_back(
        {made, quantized, StepKind::quantize, {.calls = 4, .outputs = work.outputs}, false, node});
    if (has_trait(*maker, kRectifier))
      charges_.push_back({made, quantized, StepKind::add, work, false, node});
  }
}

Timetable::Layouts Timetable::layouts_of(const Node& node) {
  const auto [found, is_new] = layouts_.try_emplace(&node);
  Layouts& own = found->second;
  if (!is_new) return own;
  if (has_trait(node, kConvolves | kPools | kPoolsGlobally) || node.op == "Resize") {
    own.in = own.out = choice_of(&node);
  } else if (has_trait(node, kUnary | kBinary) ||
             node.is_any_of({"Concat", "Pad", "Slice", "Split"})) {
    own.in = own.out = rules_.add_choice();
  } else if (node.op == "Transpose") {
    const auto order = node.attribute<Ints>("perm", Ints{});
    own = {order == Ints{0, 2, 3, 1} ? kYes : kNo, order == Ints{0, 3, 1, 2} ? kYes : kNo};
  }
  return own;
}

void Timetable::charge_layouts(const std::string& tensor) {
  const Node* maker = links_.producer(tensor);
  const Choice made = maker != nullptr ? layouts_of(*maker).out : kNo;
  const Work work{.outputs = sizes_.count(tensor)};
  const auto charge = [&](Choice yes, Choice no, const Node* node) {
    charges_.push_back({yes, no, StepKind::transpose, work, false, node});
  };
  for (const Node* reader : links_.readers(tensor)) {
    if (has_trait(*reader, kReadsOnlyShape)) continue;
    const Choice read = layouts_of(*reader).in;
    for (const auto& [last, other] : {std::pair(made, read), std::pair(read, made)}) {
      charge(last, other, reader);
      if (other != kNo) charge(last, other, reader);  // and on into the blocked layout
    }
    // Float convolutions have a blocked layout of their own, which only some nodes share.
    if (reader->op == "Conv" && made == kNo && maker != nullptr) charge(kYes, read, reader);
    if (maker != nullptr && maker->op == "Conv" && read == kNo) charge(kYes, made, reader);
  }
  if (maker != nullptr && links_.readers(tensor).empty()) charge(made, kNo, maker);
}

TensorSet Timetable::candidates() const {
  TensorSet all;
  for (const auto& [node, choice] : is_integer_) all.insert(node->outputs[0]);
  return all;
}

TensorSet Timetable::integer_with(const TensorSet& layers, TensorSet codes, bool products) const {
  TensorSet integer;
  for (const Node& node : graph_.nodes) {
    if (!is_integer_.contains(&node)) continue;
    const std::string& output = node.outputs[0];
    const bool reads_codes = std::ranges::all_of(node.inputs, [&](const std::string& input) {
      return codes.contains(input) || !sizes_.tensors.contains(input);
    });
    if (reads_codes && keeps_values(graph_, node))
      codes.insert(node.outputs.begin(), node.outputs.end());
    bool runs =
        reads_codes && (codes.contains(output) || codes.contains(after_activation(links_, output)));
    if (layers_.contains(&node))
      runs = layers.contains(output) &&
             (runs || !has_integer_arithmetic_ || !has_trait(node, kConvolves) ||
              (products && may_give_floats(node)));
    if (has_trait(node, kRectifier)) runs = integer.contains(node.inputs[0]);
    if (runs) integer.insert(output);
  }
  return integer;
}

TensorSet Timetable::integer_in(const Graph& twin) const {
  const Links links(twin);
  TensorSet layers;
  TensorSet codes;
  bool products = false;
  for (const Node& node : twin.nodes) {
    if (node.op == kQuantizer && QuantizerSpec::of(node).bits() <= 8)
      codes.insert({node.inputs[0], node.outputs[0]});
    const Node* weights = multiplies(node) ? links.producer(node.inputs[1]) : nullptr;
    if (weights != nullptr && weights->integer(kAsFloat, 0) == 0 && codes.contains(node.inputs[0]))
      layers.insert(node.outputs[0]);
    products |= node.integer(kAsProduct, 0) != 0;
  }
  return integer_with(layers, codes, products);
}

std::vector<bool> Timetable::solve(const Terms& terms,
                                   const std::function<double(const Charge&)>& price) const {
  MinCut cut = rules_;
  for (const Charge& charge : charges_) cut.charge(charge.yes, charge.no, price(charge));
  for (const auto& [node, choice] : is_integer_) {
    const std::string& name = node->outputs[0];
    if (terms.settled.contains(name))
      terms.settled.at(name) ? cut.imply(kYes, choice) : cut.imply(choice, kNo);
    if (terms.for_layers.contains(name)) cut.charge(choice, kNo, terms.for_layers.at(name));
  }
  for (const auto& [tensor, rounding] : roundings_) {
    if (terms.for_codes.contains(tensor))
      cut.charge(rounding.is_quantized, rounding.is_repeated, terms.for_codes.at(tensor));
  }
  return cut.solve();
}

std::vector<Timetable::Entry> Timetable::entries(const TensorSet& integer,
                                                 const CostTable& costs) const {
  Terms terms;
  for (const std::string& name : candidates()) terms.settled[name] = integer.contains(name);
  const auto price = [&](const Charge& charge) {
    return costs.nanoseconds(charge.kind, charge.work, charge.in_integers) / 1e6 /
           static_cast<double>(sizes_.samples);
  };
  const std::vector<bool> answers = solve(terms, price);
  std::vector<Entry> all;
  for (const Charge& charge : charges_) {
    if (answers[charge.yes] && !answers[charge.no])
      all.push_back({charge.node->label(), kind_name(charge.kind, *charge.node), price(charge)});
  }
  return all;
}

double Timetable::milliseconds(const TensorSet& integer, const CostTable& costs) const {
  double total = 1e-9;
  for (const Entry& entry : entries(integer, costs)) total += entry.milliseconds;
  return total;
}

double Timetable::share_of_time(const TensorSet& integer) const {
  double sum = 0;
  for (const CostTable& costs : target_.costs) {
    const double share = milliseconds(integer, costs) / milliseconds({}, costs);
    if (share > 1 && !target_.trades_between_cpus) return share;
    sum += share;
  }
  return sum / static_cast<double>(target_.costs.size());
}

Timetable::Plan Timetable::cheapest(const Terms& terms) const {
  std::vector<double> units;
  for (const CostTable& costs : target_.costs)
    units.push_back(milliseconds({}, costs) * 1e6 *
                    static_cast<double>(sizes_.samples * std::ssize(target_.costs)));
  const std::vector<bool> answers = solve(terms, [&](const Charge& charge) {
    double share = 0;
    for (std::size_t i = 0; i < units.size(); ++i)
      share +=
          target_.costs[i].nanoseconds(charge.kind, charge.work, charge.in_integers) / units[i];
    return share;
  });
  Plan plan;
  for (const auto& [node, choice] : is_integer_) {
    if (answers[choice]) plan.integer.insert(node->outputs[0]);
  }
  for (const auto& [tensor, rounding] : roundings_) {
    if (answers[rounding.is_quantized] && !answers[rounding.is_repeated])
      plan.rounded.insert(tensor);
  }
  return plan;
}

}  // namespace bitflock
