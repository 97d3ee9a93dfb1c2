#pragma once

#include "bitflock/data/listing.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

/// Training images that turned out damaged when a run was under way. Leaving one out would move
/// all after it, and so hold out images that have been trained on. Another takes its place instead.
class StandIns {
 public:
  StandIns() = default;
  /// From `stored()`.
  explicit StandIns(const std::string& stored);
  /// Empty unless they are in use.
  [[nodiscard]] std::string stored() const;

  /// For a run that did not begin with data.on_error=skip, and now has it.
  void use() { in_use_ = true; }
  /// A verb, for the listing of the training data in `root`. Fills the places of the damaged images
  /// that are gone, and if it `skips` those of all that cannot be read. False if not in use.
  bool fill(Listing& listing, const fs::path& root, bool skips, Fleet& fleet);
  [[nodiscard]] bool in_use() const { return in_use_; }
  /// Whether a failure's message names a training image, which may then be replaced or removed.
  bool take_note_of(std::string_view message);
  /// Whether two fingerprints of the data differ in nothing but the damaged images.
  [[nodiscard]] bool explain(const Facts& before, const Facts& now) const;

 private:
  using Places = std::map<std::size_t, std::string>;  // with the paths below the root

  [[nodiscard]] std::string name_of(std::size_t place) const;

  bool in_use_ = false;
  std::size_t stored_size_ = 0;  // of the split that `stored_` is about
  Places stored_;
  Places damaged_;
  SplitListing split_;  // as it was listed last
  fs::path root_;
};

}  // namespace bitflock
