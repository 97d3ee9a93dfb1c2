#pragma once

#include <string>
#include <string_view>

#include "bitflock/base/files.h"

namespace bitflock {

inline constexpr std::string_view kHubPrefix = "hf:";

/// Where the weights that `source` names lie. Those of "hf:OWNER/NAME" are first downloaded from
/// Hugging Face into the user's cache, unless they are there.
fs::path fetch_weights(const std::string& source);

}  // namespace bitflock
