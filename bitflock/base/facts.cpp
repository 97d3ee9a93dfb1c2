#include "bitflock/base/facts.h"

#include <algorithm>
#include <map>
#include <vector>

namespace bitflock {
namespace {

using Fact = std::pair<std::string_view, std::string_view>;

std::vector<Fact> facts_in(std::string_view bytes) {
  const auto take = [&] {
    const std::string_view text = bytes.substr(0, bytes.find('\0'));
    bytes.remove_prefix(std::min(bytes.size(), text.size() + 1));
    return text;
  };
  std::vector<Fact> facts;
  while (!bytes.empty()) {
    const std::string_view name = take();
    facts.emplace_back(name, take());
  }
  return facts;
}

}  // namespace

void Facts::add(std::string_view name, std::string_view value) {
  bytes_.append(name).append(1, '\0').append(value).append(1, '\0');
}

std::optional<Facts::Difference> Facts::difference(const Facts& first, const Facts& second) {
  const std::vector<Fact> listed = facts_in(second.bytes_);
  std::map<std::string_view, std::string_view> unmatched(listed.begin(), listed.end());
  for (const auto& [name, value] : facts_in(first.bytes_)) {
    const auto other = unmatched.extract(name);
    if (other.empty()) return Difference{std::string(name), std::string(value), std::nullopt};
    if (other.mapped() != value)
      return Difference{std::string(name), std::string(value), std::string(other.mapped())};
  }
  if (unmatched.empty()) return std::nullopt;
  const auto& [name, value] = *unmatched.begin();
  return Difference{std::string(name), std::nullopt, std::string(value)};
}

}  // namespace bitflock
