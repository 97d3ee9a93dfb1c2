#pragma once

#include <set>

#include "bitflock/data/damaged_images.h"
#include "bitflock/workspace/model_file.h"
#include "bitflock/zoo/pretrained.h"

namespace bitflock {

/// The models and data folders that a command reads. Each is read once, and must be the same on
/// all workers. A `role`, such as "model", says in messages what it is for.
class Inputs {
 public:
  /// Gets each input's name and facts, on every worker and in the same order in every equal run.
  using Witness = std::function<void(const std::string& name, const Facts& facts)>;

  /// Gets each listing as it is made, and says whether it has dealt with damaged images itself.
  using Mender = std::function<bool(Listing& listing, const std::string& path, bool skips_damaged)>;

  explicit Inputs(Fleet& fleet, Witness witness = {}, Mender mender = {})
      : fleet_(fleet), witness_(std::move(witness)), mender_(std::move(mender)) {}

  [[nodiscard]] Fleet& fleet() const { return fleet_; }
  /// Its working graph.
  const ModelFile& model(std::string_view role, const std::string& path);
  /// Those of `zoo.weights`.
  Pretrained weights(const std::string& source);
  /// Each worker lists its own copy, which may lie at another path.
  const Listing& listing(const std::string& path, const Sought& sought);
  /// Compares and witnesses the listing that will be used.
  void vouch_for(std::string_view role, const std::string& path, const Sought& sought);

  /// Why each image of those listings was left out.
  [[nodiscard]] const Names& skipped() const { return skipped_; }

 private:
  Fleet& fleet_;
  Witness witness_;
  Mender mender_;
  std::map<std::string, ModelFile> models_;
  std::map<std::pair<std::string, Sought>, Listing> listings_;
  std::set<std::string> vouched_;
  Names skipped_;
};

}  // namespace bitflock
