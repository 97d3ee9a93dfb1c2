#pragma once

#include "bitflock/stages/candidates.h"
#include "bitflock/stages/context.h"

namespace bitflock {

/// Whether the settings limit the size or the multiply-adds.
inline bool has_caps(const Settings& settings) {
  return settings.has("compress.max_bytes") || settings.has("compress.max_macs");
}

/// Compares a search's candidates with their original, on the held-out training images.
class Rater {
 public:
  explicit Rater(const StageContext& context) : context_(context) {}

  Rating rate(const Model& model, bool is_pruned);

 private:
  [[nodiscard]] Rating by_predictions(const Model& model) const;
  /// The points that the original is expected to miss on new images, if it has learnt these by
  /// heart. Else those that it misses on these.
  [[nodiscard]] double error_on_new_images(double own_error) const;

  const StageContext& context_;
  const Model original_ = context_.reference().value_or(context_.input());
  std::optional<double> new_error_;
};

}  // namespace bitflock
