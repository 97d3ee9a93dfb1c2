#include "bitflock/tasks/detect/average_precision.h"

#include <cmath>

namespace bitflock {
namespace {

constexpr unsigned kThresholds = 10;
constexpr int kRecallSteps = 100;

// Rounded as in pycocotools, since masks of whole pixels often meet a threshold exactly.
double least_overlap(unsigned threshold) {
  return 0.5 + threshold * ((0.95 - 0.5) / (kThresholds - 1));
}

enum class Outcome : std::uint8_t { miss, hit, ignored };

// `taken` has a bit for each threshold, for each truth.
Outcome match_at(unsigned threshold, const Overlaps::value_type& near, const Objects& truths,
                 std::vector<unsigned>& taken) {
  using Match = std::pair<std::size_t, double>;
  Match plain = {truths.size(), least_overlap(threshold)};
  Match excusing = plain;
  double on_difficult = 0;
  double nearest = 0;
  for (const Match& match : near) {
    const Object& truth = truths[match.first];
    if (truth.difficult && !truth.crowd) {
      on_difficult = std::max(on_difficult, match.second);
      continue;
    }
    const bool counts = !truth.crowd && truth.score > 0;
    if (counts) nearest = std::max(nearest, match.second);
    Match& best = counts ? plain : excusing;
    if (match.second >= best.second && (truth.crowd || (taken[match.first] >> threshold & 1U) == 0))
      best = match;
  }
  if (on_difficult > nearest && on_difficult >= least_overlap(threshold)) return Outcome::ignored;
  const Match& best = plain.first < truths.size() ? plain : excusing;
  if (best.first == truths.size()) return Outcome::miss;
  taken[best.first] |= 1U << threshold;
  return &best == &plain ? Outcome::hit : Outcome::ignored;
}

}  // namespace

Overlaps overlaps_of(const Objects& found, const Objects& truths,
                     const std::function<double(std::size_t, std::size_t)>& likeness) {
  std::map<std::int64_t, std::vector<std::size_t>> by_label;
  for (std::size_t i = 0; i < truths.size(); ++i) by_label[truths[i].label].push_back(i);
  Overlaps overlaps(found.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (const std::size_t truth : by_label[found[i].label]) {
      if (const double own = likeness(i, truth); own >= least_overlap(0))
        overlaps[i].emplace_back(truth, own);
    }
  }
  return overlaps;
}

double box_overlap(const Object& found, const Object& truth) {
  return truth.crowd ? found.box.within(truth.box).area() / found.box.area()
                     : overlap(found.box, truth.box);
}

void AveragePrecision::add_image(const Objects& found, const Objects& truths) {
  add_image(found, truths, overlaps_of(found, truths, [&](std::size_t own, std::size_t truth) {
              return box_overlap(found[own], truths[truth]);
            }));
}

void AveragePrecision::add_image(const Objects& found, const Objects& truths,
                                 const Overlaps& overlaps) {
  for (const Object& truth : truths)
    records_[truth.label].objects += truth.crowd || truth.difficult || truth.score == 0 ? 0 : 1;
  std::vector<unsigned> taken(truths.size());
  std::map<std::int64_t, std::int64_t> counts;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (++counts[found[i].label] > rules_.most) continue;
    Verdict verdict{found[i].score, 0, 0};
    for (unsigned threshold = 0; threshold < kThresholds; ++threshold) {
      const Outcome outcome = match_at(threshold, overlaps[i], truths, taken);
      if (outcome != Outcome::miss)
        (outcome == Outcome::hit ? verdict.hits : verdict.ignored) |= 1U << threshold;
    }
    records_[found[i].label].verdicts.push_back(verdict);
  }
}

double AveragePrecision::trapezoids_at(const Record& record, unsigned threshold) {
  std::vector<Point> curve = {{0, 1}};  // of precision over recall
  double hits = 0;
  for (const Verdict& verdict : record.verdicts) {
    if ((verdict.ignored >> threshold & 1U) != 0) continue;
    hits += verdict.hits >> threshold & 1U;
    curve.push_back(
        {hits / static_cast<double>(record.objects), hits / static_cast<double>(curve.size())});
  }
  if (curve.size() == 1) return 0;
  for (std::size_t i = curve.size(); i-- > 1;)
    curve[i - 1].y = std::max(curve[i - 1].y, curve[i].y);
  double sum = 0;
  for (int step = 0; step < kRecallSteps; ++step) {
    const double recall = step * (1.0 / kRecallSteps);
    const auto next = std::ranges::upper_bound(curve, recall, {}, &Point::x);
    if (next == curve.end()) break;
    const Point last = next[-1];
    sum +=
        std::lerp(last.y, next->y, (recall - last.x) / (next->x - last.x)) * (step == 0 ? 0.5 : 1);
  }
  return sum / kRecallSteps;
}

double AveragePrecision::precision_at(const Record& record, unsigned threshold) {
  std::vector<double> precisions;  // at each hit
  double counted = 0;
  for (const Verdict& verdict : record.verdicts) {
    if ((verdict.ignored >> threshold & 1U) != 0) continue;
    ++counted;
    if ((verdict.hits >> threshold & 1U) != 0)
      precisions.push_back(static_cast<double>(precisions.size() + 1) / counted);
  }
  for (std::size_t hit = precisions.size(); hit-- > 1;)
    precisions[hit - 1] = std::max(precisions[hit - 1], precisions[hit]);
  double sum = 0;
  std::size_t hit = 0;
  for (int step = 0; step <= kRecallSteps; ++step) {
    // A product, as in pycocotools, whose rounding decides where a recall is met exactly.
    const double recall = step * (1.0 / kRecallSteps);
    while (hit < precisions.size() &&
           static_cast<double>(hit + 1) / static_cast<double>(record.objects) < recall)
      ++hit;
    if (hit < precisions.size()) sum += precisions[hit];
  }
  return sum / (kRecallSteps + 1);
}

std::map<std::int64_t, AveragePrecision::Figures> AveragePrecision::by_class() const {
  std::map<std::int64_t, Figures> figures;
  for (auto [label, record] : records_) {
    if (record.objects == 0) continue;
    std::ranges::stable_sort(record.verdicts, std::greater{}, &Verdict::score);
    const auto area_at = rules_.by_trapezoids ? trapezoids_at : precision_at;
    double sum = 0;
    for (unsigned threshold = 0; threshold < kThresholds; ++threshold)
      sum += area_at(record, threshold);
    figures[label] = {area_at(record, 0), sum / kThresholds};
  }
  return figures;
}

}  // namespace bitflock
