#include "bitflock/fleet/pace.h"

#include <algorithm>

namespace bitflock {

std::optional<Pace::Straggler> Pace::add(std::span<const Lap> laps, double patience) {
  constexpr double kSlow = 2;
  totals_.resize(laps.size());
  named_.resize(laps.size());
  const auto pace_of = [](const Lap& lap) { return lap.seconds / static_cast<double>(lap.rounds); };
  std::vector<double> paces;
  for (std::size_t worker = 0; worker < laps.size(); ++worker) {
    Lap& total = totals_[worker];
    total = {total.rounds + laps[worker].rounds, total.seconds + laps[worker].seconds};
    if (total.rounds > 0) paces.push_back(pace_of(total));
  }
  if (paces.size() < 2) return std::nullopt;
  const auto middle = paces.begin() + (std::ssize(paces) - 1) / 2;
  std::ranges::nth_element(paces, middle);
  const double usual = *middle;

  std::optional<Straggler> found;
  double longest = 0;
  for (int worker = 0; worker < std::ssize(totals_) && !found; ++worker) {
    const Lap& total = totals_[worker];
    longest = std::max(longest, total.seconds);
    const double lost = total.seconds - usual * static_cast<double>(total.rounds);
    if (named_[worker] || total.rounds == 0 || lost < patience) continue;
    if (pace_of(total) >= kSlow * usual) found = {worker, pace_of(total) / usual};
  }
  if (found) named_[found->worker] = true;
  // Hours of good pace must not hide a worker that has become slow.
  if (longest > 10 * patience) totals_.clear();
  return found;
}

}  // namespace bitflock
