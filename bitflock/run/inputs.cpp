#include "bitflock/run/inputs.h"

#include "bitflock/base/activity.h"
#include "bitflock/data/fingerprint.h"

namespace bitflock {
namespace {

std::string name_of(std::string_view role, const std::string& path) {
  return fmt::format("{} '{}'", role, path);
}

}  // namespace

const ModelFile& Inputs::model(std::string_view role, const std::string& path) {
  const std::string name = name_of(role, path);
  if (models_.contains(name)) return models_.at(name);
  const ModelFile& file = models_[name] = load_model(path, fleet_);
  if (witness_) witness_(name, file.facts);
  return file;
}

const Listing& Inputs::listing(std::string_view role, const std::string& path, bool boxes) {
  const std::string name = name_of(role, path);
  if (listings_.contains(name)) return listings_.at(name);
  set_activity("listing the data");
  const Listing& listing = listings_[name] = list_data(path, boxes);
  const Facts facts = witness_ ? fingerprint(listing, path) : Facts();
  fleet_.require_same("the data", [&] { return witness_ ? facts : fingerprint(listing, path); });
  if (witness_) witness_(name, facts);
  return listing;
}

}  // namespace bitflock
