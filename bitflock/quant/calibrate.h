#pragma once

#include "bitflock/quant/corrections.h"
#include "bitflock/quant/insert.h"

namespace bitflock {

/// A float model that has been watched on the calibration samples, and can be quantized at any
/// precisions. Neither the order nor the number of samples costs any memory.
class Calibration {
 public:
  /// The model has its batch normalization folded. Where the options leave it open, each
  /// correction is tried at these precisions, and kept if it helps.
  Calibration(Model model, const Precisions& precisions, CalibrationContext context);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const CalibrationContext& context() const { return context_; }

  /// With quantizers, as `insert_quantizers` leaves it, and without corrections.
  Graph plain(const Precisions& precisions);
  /// With them, and ready to be frozen or trained.
  Graph finished(const Precisions& precisions);

  /// Tries the open ones again, apart from equalization. A few ruinous quantizers may have hidden
  /// what they gain.
  void choose_corrections(const Precisions& precisions);

 private:
  Graph corrected(const Precisions& precisions);

  Model model_;
  CalibrationContext context_;
  std::map<Names, Histogram> histograms_;
  std::optional<std::pair<Precisions, Graph>> latest_;  // from `corrected`
};

}  // namespace bitflock
