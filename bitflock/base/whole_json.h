#pragma once

#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

namespace bitflock {

/// For a format whose numbers are all whole. Any other becomes null, so that reading it as an
/// integer throws: the library would cast it, which is undefined for 1e99.
inline nlohmann::json parse_whole_json(std::string_view text) {
  nlohmann::json root = nlohmann::json::parse(text);
  for (std::vector waiting = {&root}; !waiting.empty();) {
    nlohmann::json& value = *waiting.back();
    waiting.pop_back();
    if (value.is_number_float()) value = nullptr;
    if (!value.is_structured()) continue;
    for (nlohmann::json& inner : value) waiting.push_back(&inner);
  }
  return root;
}

}  // namespace bitflock
