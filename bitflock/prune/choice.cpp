#include "bitflock/prune/choice.h"

#include <c10/util/accumulate.h>

#include "bitflock/exec/layers.h"

namespace bitflock {
namespace {

std::int64_t multiply_adds_of(const Node& node, const Graph& graph, const Sizes& sizes) {
  const Ints& input = sizes[node.inputs[0]];
  const Ints& result = sizes[node.outputs[0]];
  if (!multiplies(node) || result.empty()) return 0;
  const at::Tensor weights = graph.constant(node, 1);
  std::int64_t count = 0;
  if (has_trait(node, kConvolves) && weights.defined()) {
    count = c10::multiply_integers(node.op == "Conv" ? result : input) *
            (weights.numel() / weights.size(0));
  } else if (!input.empty()) {
    count = c10::multiply_integers(result) *
            (node.integer("transA", 0) != 0 ? input.front() : input.back());
  }
  return count / sizes.samples;
}

// Units that lie in the same tensors, and so cost the same.
struct Family {
  Ints units;                                  // those that are left, the least important last
  std::int64_t step = 1;                       // their count stays a multiple of this
  std::map<std::string, std::int64_t> places;  // that one of them has in each tensor

  [[nodiscard]] std::int64_t next_cut() const {
    const std::int64_t cut = (std::ssize(units) - 1) % step + 1;
    return cut < std::ssize(units) ? cut : 0;
  }
};

// Vector kernels take 16 channels at a time, which a narrow layer cannot spare.
std::int64_t usual_multiple(std::int64_t channels) {
  if (channels > 64) return 16;
  return channels > 16 ? 8 : 4;
}

std::vector<Family> families_of(const Couplings& couplings, const std::vector<double>& effects,
                                std::int64_t multiple) {
  std::vector<std::map<std::string, std::int64_t>> places(couplings.units);
  for (const auto& [tensor, lanes] : couplings.activations) {
    for (const std::int64_t unit : lanes.units) {
      if (unit != Lanes::kWhole) ++places[unit][tensor];
    }
  }
  std::map<std::map<std::string, std::int64_t>, Ints> alike;
  for (std::int64_t unit = 0; unit < couplings.units; ++unit) alike[places[unit]].push_back(unit);
  std::vector<Family> families;
  for (auto& [own, units] : alike) {
    std::ranges::stable_sort(units, std::greater(),
                             [&](std::int64_t unit) { return effects[unit]; });
    families.push_back({units, multiple > 0 ? multiple : usual_multiple(std::ssize(units)), own});
    // Heads go one by one.
    for (const auto& [node, axes] : couplings.unfolded) {
      if (own.contains(node->outputs[0])) families.back().step = 1;
    }
  }
  return families;
}

// The multiply-adds, as the tensors' widths shrink.
class Bill {
 public:
  Bill(const Graph& graph, const Sizes& sizes, const Couplings& couplings) {
    for (const auto& [tensor, lanes] : couplings.activations)
      widths_[tensor] = {std::ssize(lanes.units), std::ssize(lanes.units)};
    for (const Node& node : graph.nodes) {
      if (!multiplies(node)) continue;
      const bool mixes = std::ranges::count(couplings.readers, &node) > 0;
      items_.push_back({static_cast<double>(multiply_adds_of(node, graph, sizes)),
                        mixes ? node.inputs[0] : "", node.outputs[0]});
    }
  }

  [[nodiscard]] double total() const {
    double sum = 0;
    for (const Item& item : items_) sum += item.whole * share(item.input) * share(item.result);
    return sum;
  }
  void remove(const Family& family, std::int64_t count) {
    for (const auto& [tensor, each] : family.places) widths_.at(tensor).first -= count * each;
  }
  double saving(const Family& family, std::int64_t count, double before) {
    remove(family, count);
    const double after = total();
    remove(family, -count);
    return before - after;
  }

 private:
  struct Item {
    double whole;
    std::string input;
    std::string result;
  };

  [[nodiscard]] double share(const std::string& tensor) const {
    const auto found = widths_.find(tensor);
    return found == widths_.end() ? 1
                                  : static_cast<double>(found->second.first) /
                                        static_cast<double>(found->second.second);
  }

  std::vector<Item> items_;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> widths_;  // left, and in all
};

}  // namespace

std::int64_t multiply_adds(const Graph& graph, const Sizes& sizes) {
  std::int64_t sum = 0;
  for (const Node& node : graph.nodes) {
    if (multiplies(node)) sum += multiply_adds_of(node, graph, sizes);
  }
  return sum;
}

Choice choose_units(const Graph& graph, const Sizes& sizes, const Couplings& couplings,
                    const std::vector<double>& effects, std::int64_t budget,
                    std::int64_t multiple) {
  std::vector<Family> families = families_of(couplings, effects, multiple);
  Bill bill(graph, sizes, couplings);
  std::vector<bool> gone(couplings.units);
  while (std::llround(bill.total()) > budget) {
    const double left = bill.total();
    Family* best = nullptr;
    double least = 0;
    for (Family& family : families) {
      const std::int64_t cut = family.next_cut();
      double effect = 0;
      for (const std::int64_t unit : std::span(family.units).last(cut)) effect += effects[unit];
      const double saving = cut > 0 ? bill.saving(family, cut, left) : 0;
      if (saving <= 0 || (best != nullptr && effect / saving >= least)) continue;
      best = &family;
      least = effect / saving;
    }
    if (best == nullptr) break;
    const std::int64_t cut = best->next_cut();
    bill.remove(*best, cut);
    for (const std::int64_t unit : std::span(best->units).last(cut)) gone[unit] = true;
    best->units.resize(best->units.size() - cut);
  }
  return {gone, std::llround(bill.total())};
}

double least_share(const Graph& graph, const Sizes& sizes, std::int64_t multiple) {
  const Couplings couplings = Couplings::of(graph, sizes);
  const std::int64_t all = multiply_adds(graph, sizes);
  const std::int64_t left =
      choose_units(graph, sizes, couplings, std::vector<double>(couplings.units), 0, multiple)
          .multiply_adds;
  return left < all ? static_cast<double>(left) / static_cast<double>(all) : 1;
}

}  // namespace bitflock
