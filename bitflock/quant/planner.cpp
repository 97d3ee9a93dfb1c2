#include "bitflock/quant/mixed_precision.h"

namespace bitflock {
namespace {

double value_in(const std::map<std::string, double>& values, const std::string& name) {
  return values.contains(name) ? values.at(name) : 0;
}

}  // namespace

Planner::Planner(const Model& model, Precisions asked, const CalibrationContext& context)
    : graph_(model.graph),
      target_(context.options.target),
      asked_(std::move(asked)),
      fastest_(asked_) {
  const std::vector<const Node*> layers = quantizable_layers(graph_);
  // The tables know bytes, and convolutions over images.
  const bool is_covered = std::ranges::all_of(layers, [&](const Node* layer) {
    const Precision own = asked_.nodes.at(layer->outputs[0]);
    return (own.activations == 8 || own.computes_in_float()) &&
           graph_.constant(*layer, 1).dim() <= 4;
  });
  if (!context.options.for_speed || target_.costs.empty() || !is_covered || layers.empty()) return;
  timetable_ =
      std::make_unique<Timetable>(graph_, Sizes::of(model, context.slices, context.fleet), target_);
  const Timetable& timetable = *timetable_;
  if (timetable.milliseconds({}, target_.costs.front()) < kLeastMilliseconds) {
    timetable_.reset();
    return;
  }

  // The target's plain rules stand where they are about as quick.
  TensorSet quantized;
  for (const Node* layer : layers) {
    if (!asked_.nodes.at(layer->outputs[0]).computes_in_float())
      quantized.insert(layer->outputs[0]);
  }
  TensorSet codes;
  for (const ScaleGroup& group : place_quantizers(graph_, target_, asked_))
    codes.insert(group.tensors.begin(), group.tensors.end());
  const TensorSet plain = timetable.integer_with(quantized, codes, false);
  const TensorSet best = cheapest({}).integer;
  if (!std::ranges::includes(plain, quantized) ||
      timetable.share_of_time(plain) >
          std::min(1 / kLeastSpeedup, timetable.share_of_time(best) * 1.07))
    fastest_ = with_integer(best);
}

Timetable::Plan Planner::cheapest(Timetable::Terms terms) const {
  for (const std::string& name : asked_.named)
    terms.settled[name] = !asked_.nodes.at(name).computes_in_float();
  Timetable::Plan plan = timetable_->cheapest(terms);
  if (plan.integer.empty() || timetable_->share_of_time(plan.integer) * kLeastSpeedup <= 1)
    return plan;
  for (const std::string& name : timetable_->candidates()) terms.settled.emplace(name, false);
  return timetable_->cheapest(terms);
}

Precisions Planner::with_integer(const TensorSet& integer) const {
  const Flow flow(graph_);
  Precisions precisions = asked_;
  precisions.products = target_.results == Target::Results::of_convolutions;
  for (const Node& node : graph_.nodes) {
    const std::string& name = node.outputs[0];
    if (asked_.named.contains(name) || !flow.is_activation(name)) continue;
    if (asked_.nodes.contains(name)) {
      if (!integer.contains(name)) precisions.nodes[name].activations = Precision::kFloat;
    } else if (!target_.integer_operators.empty() &&
               !(integer.contains(name) && has_trait(node, kRectifier))) {
      precisions.nodes[name] = integer.contains(name) ? Precision{} : Precision::floating();
    }
  }
  return precisions;
}

Timetable::Terms Planner::terms_at(double price, const Sensitivity& sensitivity) const {
  // A share of the float file's bytes counts so many times as much as that share of its time.
  constexpr double kBytesAgainstTime = 4;
  std::map<std::string, double> bytes;
  double all_weights = 0;
  for (const Node* layer : quantizable_layers(graph_))
    all_weights += bytes[layer->outputs[0]] =
        static_cast<double>(graph_.constant(*layer, 1).numel());
  Timetable::Terms terms;
  for (const auto& [tensor, damage] : sensitivity.activations)
    terms.for_codes[tensor] = price * damage;
  for (const auto& [layer, damage] : sensitivity.weights) {
    const double growth = kBytesAgainstTime * 0.75 * bytes.at(layer) / all_weights;
    if (price * damage > growth && !asked_.named.contains(layer))
      terms.for_layers[layer] = price * damage - growth;
  }
  return terms;
}

// Each rung is the cheapest plan at some price for damage.
Ladder Planner::by_price(const Weigh& weigh) const {
  const Sensitivity sensitivity = weigh(with_integer(timetable_->candidates()));
  Ladder ladder;
  double price = 0;
  for (int step = 0; step < 120; ++step) {
    const Timetable::Terms terms = terms_at(price, sensitivity);
    const Timetable::Plan plan = cheapest(terms);
    Rung rung{step == 0 ? fastest_ : with_integer(plan.integer)};
    for (const std::string& tensor : plan.rounded)
      rung.damage += value_in(sensitivity.activations, tensor);
    bool has_codes = false;
    for (const auto& [layer, damage] : sensitivity.weights) {
      if (terms.for_layers.contains(layer) && !plan.integer.contains(layer)) {
        rung.precisions.nodes.at(layer) = Precision::floating();
      } else {
        rung.damage += damage;
        has_codes = true;
      }
    }
    if (step > 0 && !has_codes) break;
    price = step == 0 ? 0.003 / std::max(rung.damage, 1e-9) : price * 1.2;
    if (step == 0 || rung.damage < 0.96 * ladder.back().damage) {
      // After a plan that was ruinous, prices must catch up.
      price = std::max(price, 0.003 / std::max(rung.damage, 1e-9));
      rung.time = timetable_->share_of_time(plan.integer);
      ladder.push_back(std::move(rung));
    }
  }
  return ladder;
}

// Each rung raises one more node by one step, the one that does the most damage first.
Ladder Planner::by_damage(const Weigh& weigh) const {
  struct Raise {
    std::string node;
    Precision to;
    double damage;  // that it removes
  };
  const Links links(graph_);
  const TensorSet before = before_layers(graph_);
  std::vector<Raise> raises;
  std::map<std::string, double> latest;
  Precisions raised = fastest_;
  for (bool more = true; std::exchange(more, false);) {
    const Sensitivity sensitivity = weigh(raised);
    for (const Node& node : graph_.nodes) {
      const std::string& name = node.outputs[0];
      const std::string result = after_activation(links, name);
      const bool is_layer = sensitivity.weights.contains(name);
      // Where there is no float, raising its neighbours does not reach a tensor between two others.
      if (!is_layer && (target_.takes_float_layers || !before.contains(name) ||
                        has_trait(node, kRectifier) || !sensitivity.activations.contains(result)))
        continue;
      const std::optional<Precision> next = raised.nodes[name].raised(target_);
      if (!next) continue;
      double damage =
          value_in(sensitivity.weights, name) + value_in(sensitivity.activations, result);
      if (is_layer) damage += value_in(sensitivity.activations, node.inputs[0]);
      // A node's second step never comes before its first.
      damage = latest[name] = latest.contains(name) ? std::min(damage, latest[name]) : damage;
      raises.push_back({name, raised.nodes[name] = *next, damage});
      more |= next->raised(target_).has_value();
    }
  }
  std::ranges::stable_sort(raises, std::greater(), &Raise::damage);
  // With the last one, nothing would be quantized.
  if (!raises.empty() && target_.takes_float_layers) raises.pop_back();
  Ladder ladder = {{fastest_}};
  for (const Raise& raise : raises)
    ladder.emplace_back(ladder.back()).precisions.nodes[raise.node] = raise.to;
  for (std::size_t i = raises.size(); i-- > 0;)
    ladder[i].damage = ladder[i + 1].damage + raises[i].damage;
  return ladder;
}

Ladder Planner::ladder(Calibration& calibration, std::int64_t images) const {
  const Weigh weigh = [&](const Precisions& precisions) {
    Sensitivity found = sensitivity_of(calibration.model(), calibration.plain(precisions), images,
                                       calibration.context());
    // They are weighed as rounded to the nearest.
    constexpr double kLeftByBetterRounding = 0.3;
    for (auto& [layer, damage] : found.weights)
      damage *= calibration.context().options.rounding == "nearest" ? 1 : kLeftByBetterRounding;
    return found;
  };
  const bool has_few_bits =
      std::ranges::any_of(asked_.nodes, [](const auto& node) { return node.second.weights < 8; });
  return timetable_ && !has_few_bits ? by_price(weigh) : by_damage(weigh);
}

}  // namespace bitflock
