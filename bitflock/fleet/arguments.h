#pragma once

// mpirun takes a ":" or a "--mca" for its own, wherever they stand. So a user's words go through
// it behind a mark.

#include <string>
#include <vector>

namespace bitflock {

inline constexpr const char* kMarkedArguments = "--marked-arguments";

inline std::vector<std::string> marked(const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {kMarkedArguments};
  for (const std::string& argument : arguments) words.emplace_back("@").append(argument);
  return words;
}

/// Others stay as they are.
inline std::vector<std::string> unmarked(std::vector<std::string> arguments) {
  if (arguments.empty() || arguments.front() != kMarkedArguments) return arguments;
  arguments.erase(arguments.begin());
  for (std::string& argument : arguments) argument.erase(0, 1);
  return arguments;
}

}  // namespace bitflock
