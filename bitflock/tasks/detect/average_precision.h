#pragma once

// COCO's average precision, over objects of all sizes, with Pascal VOC's rule for difficult ones.

#include <functional>
#include <map>

#include "bitflock/data/objects.h"

namespace bitflock {

/// For each detection, the truths of its class that it is at least half like, and how like.
using Overlaps = std::vector<std::vector<std::pair<std::size_t, double>>>;
/// `likeness` takes the indices of a detection and a truth.
Overlaps overlaps_of(const Objects& found, const Objects& truths,
                     const std::function<double(std::size_t, std::size_t)>& likeness);
/// IoU, or for a crowd the share of what was found that lies in it.
double box_overlap(const Object& found, const Object& truth);

class AveragePrecision {
 public:
  struct Rules {
    std::int64_t most = INT64_MAX;  // detections of one class in an image
    /// The curve of precision over recall is joined by lines, as Ultralytics does, and not by
    /// steps.
    bool by_trapezoids = false;
  };
  AveragePrecision() = default;
  explicit AveragePrecision(Rules rules) : rules_(rules) {}

  /// By their boxes. `found` has the best first.
  void add_image(const Objects& found, const Objects& truths);
  /// A truth with a score of 0 lacks what is compared. It need not be found, and excuses one
  /// detection.
  void add_image(const Objects& found, const Objects& truths, const Overlaps& overlaps);

  /// As shares of 1.
  struct Figures {
    double at_half;  // at an IoU of 0.5
    double mean;     // over 0.5, 0.55, ... 0.95
  };
  /// By label, for the classes that have an object that is neither a crowd nor difficult.
  [[nodiscard]] std::map<std::int64_t, Figures> by_class() const;

 private:
  struct Verdict {
    double score;
    std::uint16_t hits;  // a bit for each IoU threshold
    std::uint16_t ignored;
  };
  struct Record {
    std::int64_t objects = 0;
    std::vector<Verdict> verdicts;
  };

  /// The verdicts are sorted.
  static double precision_at(const Record& record, unsigned threshold);
  static double trapezoids_at(const Record& record, unsigned threshold);

  Rules rules_;
  std::map<std::int64_t, Record> records_;
};

}  // namespace bitflock
