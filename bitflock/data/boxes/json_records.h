#pragma once

// Label files in JSON, which can be too large to hold as a tree.

#include <functional>
#include <nlohmann/json.hpp>

#include "bitflock/data/boxes/labels.h"

namespace bitflock {

/// An object in one of the lists of a file's outermost object. Errors name its file and line.
struct JsonRecord {
  const fs::path& file;
  std::int64_t line;
  const std::string& list;
  const nlohmann::json& value;

  [[noreturn]] void refuse(std::string_view problem) const { refuse_label(file, line, problem); }
  [[nodiscard]] bool has(const char* key) const {
    return value.contains(key) && !value.at(key).is_null();
  }
  /// A text as it is, and anything else as JSON.
  [[nodiscard]] std::string text(const char* key) const;
  [[nodiscard]] std::int64_t integer(const char* key) const;
  /// From a list, or from a text with commas.
  [[nodiscard]] std::array<double, 4> four_numbers(const char* key) const;
};

/// Outlines and masks are left out of the records, unless they are wanted.
void for_each_record(const fs::path& file, std::string_view text,
                     const std::function<void(const JsonRecord&)>& take,
                     bool with_outlines = false);

}  // namespace bitflock
