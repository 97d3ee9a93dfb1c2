#include "bitflock/stages/candidates.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

namespace bitflock {
namespace {

constexpr std::array<std::string_view, 4> kMeansNames = {"pruning", "calibration",
                                                         "mixed precision", "qat"};

std::string_view name_of(Means means) { return kMeansNames.at(static_cast<std::size_t>(means)); }

// Those of the latest width.
std::span<const Candidate> latest_of(std::span<const Candidate> tried) {
  std::size_t count = 1;
  while (count < tried.size() &&
         tried[tried.size() - 1 - count].attempt.keep == tried.back().attempt.keep)
    ++count;
  return tried.last(count);
}

std::optional<Means> further_means(const Goal& goal, std::span<const Candidate> own) {
  // QAT is not worth its time for a smaller gain.
  constexpr double kNoticeable = 1.03;
  const Candidate& last = own.back();
  if (last.attempt.means == Means::pruning)
    return last.is_accurate() ? std::optional(Means::calibration) : std::nullopt;
  const bool is_content = goal.seeks_least_cost && goal.is_met_by(last);
  if (last.attempt.means == Means::calibration) {
    if (is_content || last.bytes > goal.most_bytes) return std::nullopt;
    return goal.mixes_precision ? Means::mixed_precision : Means::qat;
  }
  if (last.attempt.means == Means::qat) return std::nullopt;
  const double plain = own[own.size() - 2].cost;
  // Without a table of costs the two are equal, though raised layers are slower.
  if (is_content && last.cost != plain && last.cost < plain * kNoticeable) return std::nullopt;
  return Means::qat;
}

// The widest of those that are narrower, or 0.
double width_below(double keep, std::span<const Candidate> tried) {
  double widest = 0;
  for (const Candidate& one : tried) {
    if (one.attempt.keep < keep) widest = std::max(widest, one.attempt.keep);
  }
  return widest;
}

// Towards the widest that fits. The first guess takes bytes to fall with the multiply-adds.
std::optional<double> width_for_cap(const Goal& goal, std::span<const Candidate> tried) {
  constexpr double kFinest = 1.1;
  constexpr double kUndershoot = 0.95;
  const Candidate* too_large = nullptr;
  for (const Candidate& one : tried) {
    if (one.attempt.means == Means::calibration && one.bytes > goal.most_bytes) too_large = &one;
  }
  if (too_large == nullptr) return std::nullopt;
  const double keep = too_large->attempt.keep;
  if (const double below = width_below(keep, tried); below > 0)
    return keep < below * kFinest ? std::nullopt : std::optional(std::sqrt(keep * below));
  return keep * kUndershoot * static_cast<double>(goal.most_bytes) /
         static_cast<double>(too_large->bytes);
}

// It halves until a width fails, and then bisects.
std::optional<double> further_width(const Goal& goal, std::span<const Candidate> tried) {
  constexpr double kFinest = 1.25;
  double good = HUGE_VAL;
  for (const Candidate& one : tried) {
    if (goal.is_met_by(one)) good = std::min(good, one.attempt.keep);
  }
  if (good > 1 || !goal.seeks_least_cost) return width_for_cap(goal, tried);
  const double bad = width_below(good, tried);
  if (good < bad * kFinest) return std::nullopt;
  return bad > 0 ? std::sqrt(good * bad) : good / 2;
}

}  // namespace

std::string Attempt::text() const {
  if (keep == 1) return std::string(name_of(means));
  return fmt::format("pruning to {}{}{}", keep, means == Means::pruning ? "" : " and ",
                     means == Means::pruning ? "" : name_of(means));
}

Json Candidate::stored() const {
  Json json = {{"keep", attempt.keep}, {"means", name_of(attempt.means)}};
  if (!rating) return json;
  json.update({{"drop", rating->drop},
               {"spare", rating->spare},
               {"macs", macs},
               {"size_bytes", bytes},
               {"cost", cost}});
  return json;
}

Candidate Candidate::from(const Json& stored) {
  const auto* name = std::ranges::find(kMeansNames, stored.at("means").get<std::string>());
  const Attempt attempt{stored.at("keep"), static_cast<Means>(name - kMeansNames.begin())};
  if (!stored.contains("drop")) return {attempt};
  return {attempt, Rating{stored.at("drop"), stored.at("spare")}, stored.at("macs"),
          stored.at("size_bytes"), stored.at("cost")};
}

bool Goal::is_met_by(const Candidate& candidate) const {
  return candidate.attempt.means != Means::pruning && candidate.is_accurate() &&
         candidate.bytes <= most_bytes;
}

const Candidate* Goal::best_of(std::span<const Candidate> tried) const {
  const auto rank = [&](const Candidate& one) {
    return std::pair(seeks_least_cost ? one.cost : one.rating.value_or(Rating{}).drop,
                     one.attempt.means == Means::mixed_precision);
  };
  const Candidate* best = nullptr;
  for (const Candidate& one : tried) {
    if (is_met_by(one) && (best == nullptr || rank(one) < rank(*best))) best = &one;
  }
  return best;
}

std::optional<Attempt> Goal::next_after(std::span<const Candidate> tried) const {
  if (tried.empty()) return Attempt{widest, widest < 1 ? Means::pruning : Means::calibration};
  if (const std::optional<Means> means = further_means(*this, latest_of(tried)))
    return Attempt{tried.back().attempt.keep, *means};
  const std::optional<double> wanted = further_width(*this, tried);
  if (!wanted || std::ranges::count(tried, Means::pruning, [](const Candidate& one) {
                   return one.attempt.means;
                 }) >= tries)
    return std::nullopt;
  const double keep = std::max(narrowest, std::floor(100 * *wanted + 1e-9) / 100);
  if (keep >= widest ||
      std::ranges::any_of(tried, [=](const Candidate& one) { return one.attempt.keep == keep; }))
    return std::nullopt;
  return Attempt{keep, Means::pruning};
}

}  // namespace bitflock
