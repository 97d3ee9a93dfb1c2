#pragma once

#include "bitflock/passes/lookups.h"
#include "bitflock/train/loop.h"

namespace bitflock {

/// A training in which weights that have a codebook keep it: their codewords and gains train.
class TiedCodebooks {
 public:
  explicit TiedCodebooks(const Training& training);

  [[nodiscard]] const Training& training() const { return tied_; }
  /// The student as it was given, with what has been learnt.
  [[nodiscard]] Graph student_with(const NamedTensors& learnt) const;

 private:
  Graph student_;
  Training tied_;
  std::vector<Lookup> lookups_;
};

}  // namespace bitflock
