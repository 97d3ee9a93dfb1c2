#pragma once

#include <functional>
#include <map>
#include <string>

#include "bitflock/data/listing.h"
#include "bitflock/run/model_file.h"

namespace bitflock {

/// The models and data folders that a command reads. Each is read once, and must be the same on
/// all workers. A `role`, such as "model", says in messages what it is for.
class Inputs {
 public:
  /// Gets each input's name and facts, on every worker and in the same order in every equal run.
  using Witness = std::function<void(const std::string& name, const Facts& facts)>;

  explicit Inputs(Fleet& fleet, Witness witness = {})
      : fleet_(fleet), witness_(std::move(witness)) {}

  [[nodiscard]] Fleet& fleet() const { return fleet_; }
  /// Its working graph.
  const ModelFile& model(std::string_view role, const std::string& path);
  /// Each worker lists its own copy, which may lie at another path. `boxes` is as in `list_data`.
  const Listing& listing(std::string_view role, const std::string& path, bool boxes);

 private:
  Fleet& fleet_;
  Witness witness_;
  std::map<std::string, ModelFile> models_;
  std::map<std::string, Listing> listings_;
};

}  // namespace bitflock
