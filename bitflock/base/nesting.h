#pragma once

// Parsers spend memory on each open bracket, and walks of their trees spend stack. So the depth of
// a text is checked before it is parsed.

#include <cstddef>
#include <optional>
#include <string_view>

namespace bitflock {

/// Of JSON, YAML and XML.
inline constexpr int kDeepestNesting = 64;
inline constexpr std::string_view kNestedTooDeeply =
    "it is nested too deeply, past the limit of 64 levels";

// Both give the line, counted from 1, where the text passes that depth. It need not be valid.

std::optional<std::size_t> line_of_too_many_brackets(std::string_view json);
std::optional<std::size_t> line_of_too_many_elements(std::string_view xml);

}  // namespace bitflock
