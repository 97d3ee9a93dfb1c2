#pragma once

#include "bitflock/base/files.h"

namespace bitflock {

inline constexpr std::string_view kHubPrefix = "hf:";

/// Where the weights that `source` names lie. Those of "hf:OWNER/NAME" are first downloaded from
/// Hugging Face into the user's cache, with their config files, unless they are there.
fs::path locate_weights(const std::string& source);

/// The same for weights that a network is to be built for, so their config must name none other.
fs::path fetch_weights(const std::string& source);

}  // namespace bitflock
