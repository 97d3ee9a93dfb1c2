#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace bitflock {

/// As YAML::Load, but a text that is too long or too deep, as written or with its aliases spelled
/// out, is a YAML::Exception too.
YAML::Node load_bounded_yaml(const std::string& text);

}  // namespace bitflock
