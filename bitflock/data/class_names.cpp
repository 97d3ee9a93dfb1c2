#include "bitflock/data/class_names.h"

#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <memory>
#include <span>

#include "bitflock/base/text.h"

namespace bitflock {

std::string folded_name(std::string name) {
  std::ranges::replace(name, '_', ' ');
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> plain(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  return plain ? reinterpret_cast<const char*>(plain.get()) : name;
}

std::vector<std::int64_t> places_among(const std::vector<std::string>& known,
                                       const std::vector<std::string>& names) {
  std::map<std::string, std::int64_t> exact;
  std::map<std::string, std::int64_t> alike;
  for (std::int64_t place = 0; place < std::ssize(known); ++place) {
    if (!exact.emplace(composed(known[place]), place).second) continue;
    if (const auto [entry, is_new] = alike.emplace(folded_name(known[place]), place); !is_new)
      entry->second = -1;
  }
  std::vector<std::int64_t> places;
  for (const std::string& name : names) {
    const auto found = exact.find(composed(name));
    places.push_back(found != exact.end() ? found->second
                                          : alike.emplace(folded_name(name), -1).first->second);
  }
  return places;
}

std::vector<std::string> numbered_names(std::int64_t count) {
  std::vector<std::string> names;
  while (std::ssize(names) < count) names.push_back(std::to_string(names.size()));
  return names;
}

std::string first_names(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 5;
  const auto shown = std::span(names).first(std::min(kShown, names.size()));
  return fmt::format("{}{}", fmt::join(shown, ", "), names.size() > kShown ? ", ..." : "");
}

}  // namespace bitflock
