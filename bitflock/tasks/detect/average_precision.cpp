#include "bitflock/tasks/detect/average_precision.h"

#include <functional>

namespace bitflock {
namespace {

constexpr unsigned kThresholds = 10;
constexpr int kRecallSteps = 100;

double least_overlap(unsigned threshold) { return 0.5 + threshold * (0.45 / (kThresholds - 1)); }

struct Truth {
  const Object* object;
  unsigned taken = 0;  // a bit for each threshold
};

// What a detection overlaps.
struct Surroundings {
  std::vector<std::pair<double, Truth*>> near;
  double in_crowd = 0;
  double on_difficult = 0;  // its IoU with such an object, if no other is as near

  Surroundings(const Rect& found, std::vector<Truth>& truths) {
    double nearest = 0;
    for (Truth& truth : truths) {
      const Rect& box = truth.object->box;
      const double iou = overlap(found, box);
      if (truth.object->crowd) {
        in_crowd = std::max(in_crowd, found.within(box).area() / found.area());
      } else if (truth.object->difficult) {
        on_difficult = std::max(on_difficult, iou);
      } else if (iou >= least_overlap(0)) {
        near.emplace_back(iou, &truth);
        nearest = std::max(nearest, iou);
      }
    }
    if (on_difficult <= nearest) on_difficult = 0;
  }
};

}  // namespace

void AveragePrecision::add_image(const Objects& found, const Objects& truths) {
  std::map<std::int64_t, std::vector<Truth>> by_label;
  for (const Object& truth : truths) {
    by_label[truth.label].push_back({&truth});
    records_[truth.label].objects += truth.crowd || truth.difficult ? 0 : 1;
  }
  for (const Object& detection : found) {
    const auto [near, in_crowd, on_difficult] =
        Surroundings(detection.box, by_label[detection.label]);
    Verdict verdict{detection.score, 0, 0};
    for (unsigned threshold = 0; threshold < kThresholds; ++threshold) {
      const auto bit = static_cast<std::uint16_t>(1U << threshold);
      std::pair<double, Truth*> best = {least_overlap(threshold), nullptr};
      for (const auto& match : near) {
        if (match.first >= best.first && (match.second->taken & bit) == 0) best = match;
      }
      if (best.second != nullptr && on_difficult < best.first) {
        best.second->taken |= bit;
        verdict.hits |= bit;
      } else if (std::max(in_crowd, on_difficult) >= best.first) {
        verdict.ignored |= bit;
      }
    }
    records_[detection.label].verdicts.push_back(verdict);
  }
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
    double sum = 0;
    for (unsigned threshold = 0; threshold < kThresholds; ++threshold)
      sum += precision_at(record, threshold);
    figures[label] = {precision_at(record, 0), sum / kThresholds};
  }
  return figures;
}

}  // namespace bitflock
