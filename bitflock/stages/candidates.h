#pragma once

// What `compress` has tried, and what follows from that. None of this touches a model.

#include <optional>
#include <span>

#include "bitflock/base/json.h"

namespace bitflock {

/// How a model of one width is made, from the least work to the most.
enum class Means : std::uint8_t { pruning, calibration, mixed_precision, qat };

struct Attempt {
  double keep = 1;  // as `prune.keep`
  Means means = Means::calibration;

  [[nodiscard]] std::string text() const;
  bool operator==(const Attempt&) const = default;
};

/// How a model compares with its original on the held-out images.
struct Rating {
  double drop = 0;   // in points, or without a metric in dB
  double spare = 0;  // what more it may lose; below 0 if it has lost too much
};

struct Candidate {
  Attempt attempt;
  std::optional<Rating> rating;  // none if its stage has failed
  std::int64_t macs = 0;
  std::int64_t bytes = 0;
  double cost = 0;  // as a share of the original's

  [[nodiscard]] bool is_accurate() const { return rating && rating->spare >= 0; }
  [[nodiscard]] Json stored() const;
  static Candidate from(const Json& stored);
};

struct Goal {
  bool seeks_least_cost = true;  // else the least drop
  std::int64_t most_bytes = INT64_MAX;
  double widest = 1;     // the largest `prune.keep` that is allowed
  double narrowest = 1;  // and the smallest that can be reached
  std::int64_t tries = 0;
  bool mixes_precision = true;

  [[nodiscard]] bool is_met_by(const Candidate& candidate) const;
  /// Null if none meets it.
  [[nodiscard]] const Candidate* best_of(std::span<const Candidate> tried) const;
  /// Nothing once the search is over.
  [[nodiscard]] std::optional<Attempt> next_after(std::span<const Candidate> tried) const;
};

}  // namespace bitflock
