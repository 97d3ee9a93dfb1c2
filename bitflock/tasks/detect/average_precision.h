#pragma once

// COCO's average precision, over objects of all sizes, with Pascal VOC's rule for difficult ones.

#include <map>

#include "bitflock/data/objects.h"

namespace bitflock {

class AveragePrecision {
 public:
  /// `found` has the best first.
  void add_image(const Objects& found, const Objects& truths);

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

  std::map<std::int64_t, Record> records_;
};

}  // namespace bitflock
