#include "bitflock/zoo/darknet_cfg.h"

#include <cmath>

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/labels.h"

namespace bitflock {
namespace {

constexpr double kLargestNumber = 1e6;
constexpr std::size_t kLongestList = 256;

}  // namespace

void CfgSection::refuse(const std::string& key, std::string_view problem) const {
  throw InputError("'{}', line {}: in [{}], {}", source,
                   entries.contains(key) ? entries.at(key).line : line, kind, problem);
}

std::string CfgSection::text(const std::string& key, const std::string& fallback) const {
  return entries.contains(key) ? entries.at(key).value : fallback;
}

std::vector<double> CfgSection::numbers(const std::string& key) const {
  std::vector<double> values;
  for (const std::string& field : split(text(key, ""), ", \t")) {
    if (field.empty()) continue;
    const std::optional<double> value = number_in(field);
    if (!value || std::abs(*value) > kLargestNumber)
      refuse(key,
             fmt::format("{} has '{}', which is no number up to {}", key, field, kLargestNumber));
    if (values.size() == kLongestList)
      refuse(key, fmt::format("{} has more numbers than the limit of {}", key, kLongestList));
    values.push_back(*value);
  }
  return values;
}

std::int64_t CfgSection::integer(const std::string& key, std::optional<std::int64_t> fallback,
                                 std::int64_t least) const {
  const std::vector<double> values = numbers(key);
  if (values.empty() && fallback) return *fallback;
  if (values.size() != 1 || values[0] != std::floor(values[0]) ||
      values[0] < static_cast<double>(least))
    refuse(key, fmt::format("{} must be a whole number of at least {}", key, least));
  return std::llround(values[0]);
}

std::vector<CfgSection> parse_cfg(std::string_view text, const std::string& source) {
  std::vector<CfgSection> sections;
  std::int64_t number = 0;
  for (const std::string& whole :
       split(text, text.find('\n') == std::string_view::npos ? "\r" : "\n")) {
    ++number;
    const std::string line = split(whole, "#;").front();
    const std::size_t equals = line.find('=');
    if (line.starts_with('[') && line.ends_with(']')) {
      sections.push_back({source, number, lower_case(trimmed(line.substr(1, line.size() - 2)))});
    } else if (equals != std::string::npos && !sections.empty()) {
      // Darknet goes by the first of two.
      sections.back().entries.try_emplace(std::string(trimmed(line.substr(0, equals))),
                                          std::string(trimmed(line.substr(equals + 1))), number);
    } else if (!line.empty()) {
      throw InputError(
          "'{}', line {}: a Darknet file has only [section] lines, and key=value lines below them",
          source, number);
    }
  }
  if (sections.empty() || (sections[0].kind != "net" && sections[0].kind != "network"))
    throw InputError("'{}' does not begin with [net], as a Darknet file does", source);
  return sections;
}

}  // namespace bitflock
