#include "bitflock/workspace/inputs.h"

#include "bitflock/base/activity.h"
#include "bitflock/data/fingerprint.h"
#include "bitflock/zoo/hub.h"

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

Pretrained Inputs::weights(const std::string& source) {
  set_activity("reading the weights");
  const std::string bytes =
      fleet_.once([&] { return read_file(fetch_weights(source), "weights"); });
  const std::string name = name_of("zoo.weights", source);
  if (vouched_.insert(name).second && witness_) witness_(name, facts_of_file(bytes));
  return Pretrained::among(parse_weights(bytes, source), source);
}

const Listing& Inputs::listing(const std::string& path, const Sought& sought) {
  const std::pair key(path, sought);
  if (listings_.contains(key)) return listings_.at(key);
  set_activity("listing the data");
  Listing listed = list_data(path, sought);
  const bool is_mended = mender_ && mender_(listed, path, sought.skips_damaged);
  if (sought.skips_damaged && !is_mended) listed = without_damaged(std::move(listed), fleet_);
  return listings_[key] = std::move(listed);
}

void Inputs::vouch_for(std::string_view role, const std::string& path, const Sought& sought) {
  const std::string name = name_of(role, path);
  if (!vouched_.insert(name).second) return;
  const Listing& listed = listing(path, sought);
  set_activity("listing the data");
  const Facts facts = witness_ ? fingerprint(listed, path) : Facts();
  fleet_.require_same("the data", [&] { return witness_ ? facts : fingerprint(listed, path); });
  skipped_.insert(skipped_.end(), listed.skipped.begin(), listed.skipped.end());
  if (witness_) witness_(name, facts);
}

}  // namespace bitflock
