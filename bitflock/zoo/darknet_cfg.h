#pragma once

// The text that describes a Darknet model.

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace bitflock {

/// Errors name the file and the line.
struct CfgSection {
  struct Entry {
    std::string value;
    std::int64_t line;
  };

  std::string source;
  std::int64_t line;
  std::string kind;
  std::map<std::string, Entry> entries;

  /// At the key's line if it has one, else at the section's.
  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;
  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const;
  /// None if the key is missing.
  [[nodiscard]] std::vector<double> numbers(const std::string& key) const;
  /// At least `least`. Without a fallback the key must be there.
  [[nodiscard]] std::int64_t integer(const std::string& key, std::optional<std::int64_t> fallback,
                                     std::int64_t least = 1) const;
};

/// The first section is [net].
std::vector<CfgSection> parse_cfg(std::string_view text, const std::string& source);

}  // namespace bitflock
