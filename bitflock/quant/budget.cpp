// quant.guard and quant.max_drop: the search for the fewest layers to raise.

#include <fmt/ranges.h>

#include "bitflock/quant/damage.h"

namespace bitflock {
namespace {

struct Raise {
  Damage damage;  // that it removes
  Precision to;
};
using Raises = std::vector<Raise>;

// Every step up that any layer can take, the most useful first.
Raises possible_raises(Calibration& calibration, Precisions precisions, const Budget& budget) {
  const CalibrationContext& context = calibration.context();
  Raises raises;
  std::map<std::string, std::size_t> latest;
  for (bool more = true; more;) {
    more = false;
    const Model twin{calibration.plain(precisions), calibration.model().runtime};
    for (Damage damage :
         rank_layers(twin, context.ends, budget.parts, context.few(budget.ranking_images),
                     context.fleet, context.progress)) {
      Precision& precision = precisions.nodes.at(damage.output);
      const std::optional<Precision> next = precision.raised(context.options.target);
      if (!next) continue;
      // A layer's second step never comes before its first.
      if (latest.contains(damage.output))
        damage.noise = std::min(damage.noise, raises[latest[damage.output]].damage.noise);
      latest[damage.output] = raises.size();
      raises.push_back({damage, precision = *next});
      more |= next->raised(context.options.target).has_value();
    }
  }
  std::ranges::stable_sort(raises, std::greater(),
                           [](const Raise& raise) { return raise.damage.noise; });
  // With the last one, nothing would be quantized.
  if (!raises.empty() && context.options.target.takes_float_layers) raises.pop_back();
  return raises;
}

class Search {
 public:
  Search(const Budget& budget, Calibration& calibration, const Precisions& precisions)
      : budget_(budget), calibration_(calibration), start_(precisions) {}

  Judged run() {
    if (suffice({})) return best_;
    const Raises all = possible_raises(calibration_, start_, budget_);
    const auto first = [&](std::int64_t count) { return Raises(all.begin(), all.begin() + count); };
    std::int64_t too_few = 0;
    std::int64_t enough = std::min<std::int64_t>(1, std::ssize(all));
    for (; !suffice(first(enough)); enough = std::min(2 * enough, std::ssize(all))) {
      too_few = enough;
      if (enough < std::ssize(all)) continue;
      report();
      return best_;
    }
    while (enough - too_few > 1) {
      const std::int64_t middle = (enough + too_few) / 2;
      (suffice(first(middle)) ? enough : too_few) = middle;
    }
    drop_needless();
    report();
    return best_;
  }

 private:
  bool suffice(const Raises& raises) {
    Precisions precisions = start_;
    for (const Raise& raise : raises) precisions.nodes.at(raise.damage.output) = raise.to;
    Graph graph = calibration_.finished(precisions);
    const Verdict verdict = budget_.judge(graph);
    if (!raises.empty() || !verdict.is_good)
      calibration_.context().progress.note(
          fmt::format("with {} raise(s), {}", raises.size(), verdict.text));
    const Verdict& kept = best_.verdict;
    if (verdict.is_good || raises.empty() ||
        (!kept.is_tolerable && (verdict.is_tolerable || verdict.distance < kept.distance))) {
      best_ = {std::move(graph), verdict};
      chosen_ = raises;
    }
    return verdict.is_good;
  }

  // The last raise was needed, but may have made some before it needless.
  void drop_needless() {
    constexpr std::int64_t kMostTries = 8;
    const std::int64_t last = std::ssize(chosen_) - 2;
    for (std::int64_t index = last; index >= 0 && index > last - kMostTries; --index) {
      Raises fewer = chosen_;
      fewer.erase(fewer.begin() + index);
      if (std::ranges::none_of(fewer.begin() + index, fewer.end(), [&](const Raise& later) {
            return later.damage.output == chosen_[index].damage.output;
          }))
        suffice(fewer);
    }
  }

  void report() const {
    if (chosen_.empty()) return;
    std::map<std::string, std::string> raised;
    for (const Raise& raise : chosen_) raised[raise.damage.layer] = raise.to.text();
    Names entries;
    for (const auto& [layer, precision] : raised)
      entries.push_back(fmt::format("{}={}", layer, precision));
    calibration_.context().progress.note(fmt::format("note: {} raised {} layer(s): [{}]",
                                                     budget_.setting, entries.size(),
                                                     fmt::join(entries, ",")));
  }

  const Budget& budget_;
  Calibration& calibration_;
  const Precisions& start_;
  Raises chosen_;
  Judged best_;
};

}  // namespace

Judged quantize_within(const Budget& budget, Calibration& calibration,
                       const Precisions& precisions) {
  return Search(budget, calibration, precisions).run();
}

}  // namespace bitflock
