#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace bitflock {

/// For "bash", "zsh" or "fish". It knows the app's commands and flags, and all settings.
std::string completion_script(const CLI::App& app, const std::string& shell);

}  // namespace bitflock
