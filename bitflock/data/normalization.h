#pragma once

#include "bitflock/data/preprocess.h"

namespace bitflock {

/// What is done to the values of pixels, as opposed to their places.
struct Normalization {
  std::string name;  // as `data.normalize` has it; empty if there is none
  std::string channels;
  std::vector<double> mean;  // one number, or one for each channel in their order
  std::vector<double> deviation;

  static Normalization named(const std::string& name, const std::string& channels);
  /// The settings that ask for it, as a user would type them.
  [[nodiscard]] std::string words() const;
  [[nodiscard]] Preprocessing applied_to(Preprocessing how) const;
  /// Replaces `data.channels`, `data.mean` and `data.std`.
  void set(Settings& settings) const;
};

/// Those that most models take, for any of these orders of channels. The commonest comes first.
std::vector<Normalization> usual_normalizations(const std::vector<std::string>& orders);

}  // namespace bitflock
