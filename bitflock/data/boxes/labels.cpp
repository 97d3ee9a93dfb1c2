#include "bitflock/data/boxes/labels.h"

#include <charconv>
#include <cmath>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"

namespace bitflock {

void refuse_label(const fs::path& file, std::int64_t line, std::string_view problem) {
  constexpr std::size_t kLongest = 300;
  throw InputError("'{}', line {}: {}", file.string(), line, as_utf8(problem.substr(0, kLongest)));
}

std::optional<double> number_in(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value))
    return std::nullopt;
  return value;
}

std::optional<std::int64_t> whole_number_in(std::string_view text) {
  constexpr double kExactBelow = 9e15;
  const std::optional<double> value = number_in(text);
  if (!value || *value != std::floor(*value) || std::abs(*value) > kExactBelow) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

}  // namespace bitflock
