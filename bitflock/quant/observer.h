#pragma once

#include <optional>

#include "bitflock/fleet/fleet.h"
#include "bitflock/quant/ranges.h"
#include "bitflock/train/task.h"

namespace bitflock {

/// Runs a model over samples, and looks at some of its tensors. Refuses one that is not finite.
class Observer {
 public:
  Observer(const Model& model, Names tensors, Fleet& fleet, Progress& progress);

  [[nodiscard]] std::vector<Extent> extents(const PlainSlices& slices) const;
  [[nodiscard]] std::vector<Histogram> histograms(const PlainSlices& slices) const;

 private:
  /// Nothing if a value lies outside its tensor's extent.
  [[nodiscard]] std::optional<std::vector<Histogram>> count(const PlainSlices& slices,
                                                            const std::vector<Extent>& extents,
                                                            std::int64_t bins) const;
  /// Merges over all slices the rows that measure(tensor's index, its values, its row) fills.
  template <class T, class Measure>
  [[nodiscard]] at::Tensor merged(const PlainSlices& slices, std::string_view activity, Merge merge,
                                  std::int64_t row_size, Measure measure) const;

  Names tensors_;
  FixedModel model_;
  Fleet& fleet_;
  Progress& progress_;
};

}  // namespace bitflock
