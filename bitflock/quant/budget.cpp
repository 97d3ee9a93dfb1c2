// quant.max_drop: the search for the fewest layers to raise.

#include <fmt/ranges.h>

#include <algorithm>

#include "bitflock/quant/damage.h"

namespace bitflock {
namespace {

struct Raise {
  Damage damage;  // that it removes
  Precision to;
};
using Raises = std::vector<Raise>;

// Every step up that any layer can take, the most useful first.
Raises possible_raises(Calibration& calibration, Precisions precisions, std::int64_t images) {
  const Workshop& shop = calibration.shop();
  Raises raises;
  std::map<std::string, std::size_t> latest;
  for (bool more = true; more;) {
    more = false;
    const Model twin{calibration.plain(precisions), calibration.model().runtime};
    for (Damage damage :
         rank_layers(twin, shop.ends, shop.few(images), shop.fleet, shop.progress)) {
      Precision& precision = precisions.nodes.at(damage.output);
      const std::optional<Precision> next = precision.raised(shop.options.target);
      if (!next) continue;
      // A layer's second step never comes before its first.
      if (latest.contains(damage.output))
        damage.noise = std::min(damage.noise, raises[latest[damage.output]].damage.noise);
      latest[damage.output] = raises.size();
      raises.push_back({damage, precision = *next});
      more |= next->raised(shop.options.target).has_value();
    }
  }
  std::ranges::stable_sort(raises, std::greater(),
                           [](const Raise& raise) { return raise.damage.noise; });
  // With the last one, nothing would be quantized.
  if (!raises.empty() && shop.options.target.takes_float_layers) raises.pop_back();
  return raises;
}

class Search {
 public:
  Search(const Budget& budget, Calibration& calibration, const Precisions& precisions)
      : budget_(budget), calibration_(calibration), start_(precisions) {}

  Graph run() {
    if (suffice({})) return best_;
    const Raises all = possible_raises(calibration_, start_, budget_.ranking_images);
    const auto first = [&](std::int64_t count) { return Raises(all.begin(), all.begin() + count); };
    std::int64_t too_few = 0;
    std::int64_t enough = std::min<std::int64_t>(1, std::ssize(all));
    for (; !suffice(first(enough)); enough = std::min(2 * enough, std::ssize(all))) {
      too_few = enough;
      if (enough < std::ssize(all)) continue;
      throw RunError(
          "quant.max_drop={} cannot be met: with layers raised as far as they go, the least drop "
          "was {:.2f}; allow more, or use qat without it",
          budget_.most_drop, least_drop_);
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
    const double drop = budget_.drop_of(graph);
    calibration_.shop().progress.note(
        fmt::format("with {} raise(s), the drop is {:.2f}", raises.size(), drop));
    least_drop_ = std::min(least_drop_, drop);
    if (!is_within(drop, budget_.most_drop)) return false;
    best_ = std::move(graph);
    chosen_ = raises;
    return true;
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
    std::map<std::string, std::string> raised;
    for (const Raise& raise : chosen_) raised[raise.damage.layer] = raise.to.text();
    Names entries;
    for (const auto& [layer, precision] : raised)
      entries.push_back(fmt::format("{}={}", layer, precision));
    calibration_.shop().progress.note(fmt::format("note: quant.max_drop raised {} layer(s): [{}]",
                                                  entries.size(), fmt::join(entries, ",")));
  }

  const Budget& budget_;
  Calibration& calibration_;
  const Precisions& start_;
  double least_drop_ = INFINITY;
  Raises chosen_;
  Graph best_;
};

}  // namespace

Graph quantize_within(const Budget& budget, Calibration& calibration,
                      const Precisions& precisions) {
  return Search(budget, calibration, precisions).run();
}

}  // namespace bitflock
