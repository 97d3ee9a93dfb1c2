#include "bitflock/base/nesting.h"

#include <algorithm>

namespace bitflock {
namespace {

std::size_t line_at(std::string_view text, std::size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

}  // namespace

std::optional<std::size_t> line_of_too_many_brackets(std::string_view json) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '"') quoted = !quoted;
    if (quoted) {
      if (letter == '\\') ++at;
    } else if (letter == ']' || letter == '}') {
      depth = std::max(depth - 1, 0);
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestNesting) {
      return line_at(json, at);
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> line_of_too_many_elements(std::string_view xml) {
  int depth = 0;
  for (std::size_t at = xml.find('<'); at != std::string_view::npos; at = xml.find('<', at)) {
    const std::string_view rest = xml.substr(at);
    std::size_t length = rest.find(rest.starts_with("<!--") ? "-->" : ">");
    if (rest.starts_with("<![CDATA[")) length = rest.find("]]>");
    if (length == std::string_view::npos) break;
    if (rest[1] == '/') {
      depth = std::max(depth - 1, 0);
    } else if (rest[1] != '!' && rest[1] != '?' && rest[length - 1] != '/' &&
               ++depth > kDeepestNesting) {
      return line_at(xml, at);
    }
    at += length;
  }
  return std::nullopt;
}

}  // namespace bitflock
