#pragma once

// What the fuzz targets share. tools/fuzz.py builds and runs them.

#include <string_view>
#include <vector>

#include "bitflock/base/error.h"
#include "bitflock/base/files.h"

namespace bitflock::fuzz {

/// Each target defines this. It may throw an InputError; any other exception counts as a crash.
void parse(std::string_view input);

/// An input that stands for several files has a line of five equals signs between them. Missing
/// ones are empty.
std::vector<std::string_view> parts_of(std::string_view input, std::size_t count);

/// Writes a file below the working folder, which the runner makes for each run.
fs::path written(const fs::path& name, std::string_view content);

/// Runs one of several parsers that get the same input. Returns whether it took that.
template <class Parser>
bool accepts(Parser parser) {
  try {
    parser();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace bitflock::fuzz
