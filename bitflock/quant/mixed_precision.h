#pragma once

// Which nodes get more bits, or stay float: for speed, and for accuracy.

#include "bitflock/quant/calibrate.h"
#include "bitflock/quant/timetable.h"

namespace bitflock {

/// Precisions, with the error that they are expected to cause.
struct Rung {
  Precisions precisions;
  double damage = 0;
  std::optional<double> time;  // as a share of the float model's, where costs decide
};
/// Each rung costs more than the one before, and is more exact.
using Ladder = std::vector<Rung>;

class Planner {
 public:
  /// `model` is the float one that is to be calibrated.
  Planner(const Model& model, Precisions asked, const CalibrationContext& context);

  /// As asked, apart from what the target runs faster in float.
  [[nodiscard]] const Precisions& fastest() const { return fastest_; }
  /// From those upwards.
  [[nodiscard]] Ladder ladder(Calibration& calibration, std::int64_t images) const;

 private:
  using Weigh = std::function<Sensitivity(const Precisions&)>;

  [[nodiscard]] Precisions with_integer(const TensorSet& integer) const;
  [[nodiscard]] Timetable::Plan cheapest(Timetable::Terms terms) const;
  [[nodiscard]] Timetable::Terms terms_at(double price, const Sensitivity& sensitivity) const;
  [[nodiscard]] Ladder by_price(const Weigh& weigh) const;
  [[nodiscard]] Ladder by_damage(const Weigh& weigh) const;

  Graph graph_;
  Target target_;
  Precisions asked_;
  std::unique_ptr<const Timetable> timetable_;  // where costs decide
  Precisions fastest_;
};

struct Verdict {
  bool is_good = true;
  bool is_tolerable = true;  // if nothing good can be had
  double distance = 0;       // from the float model, in dB or points
  std::string text;
  std::optional<double> excess;  // the error over what is good, if it varies smoothly
};

struct Judged {
  Graph graph;
  Verdict verdict;
};

struct Budget {
  std::string setting;  // that asks for it
  std::int64_t ranking_images;
  std::function<Verdict(const Graph&)> judge;
};

/// The finished graph at the lowest rung that is good; if there is none, the nearest.
Judged quantize_within(const Budget& budget, Calibration& calibration, const Planner& planner);

}  // namespace bitflock
