#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace bitflock {

using Json = nlohmann::ordered_json;

/// With a final newline. Names that are not UTF-8 do not make it fail.
inline std::string json_text(const Json& json, int indent = 2) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}
inline std::string json_line(const Json& json) { return json_text(json, -1); }

/// For `Json::from_msgpack`. Unlike JSON, it carries any bytes in a string.
inline std::string as_msgpack(const Json& json) {
  std::string bytes;
  Json::to_msgpack(json, bytes);
  return bytes;
}

}  // namespace bitflock
