#pragma once

#include <string>
#include <vector>

namespace bitflock::api {

/// Runs the program `words[0]`, and passes its messages on. Returns its standard output, or throws
/// its failure as an Error.
std::string output_of(std::vector<std::string> words);

}  // namespace bitflock::api
