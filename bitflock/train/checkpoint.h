#pragma once

// A checkpoint file holds named parts, each under a checksum. docs/runs.md has its layout.

#include <map>

#include "bitflock/base/error.h"
#include "bitflock/base/files.h"

namespace bitflock {

using State = std::map<std::string, std::string>;

/// The file is not what was written.
class DamagedCheckpoint : public InputError {
 public:
  DamagedCheckpoint(const fs::path& path, std::string_view cause)
      : InputError("'{}' is damaged ({})", path.string(), cause) {}
};

/// In one step, and through to the disk.
void write_checkpoint(const fs::path& path, const State& state);
State read_checkpoint(const fs::path& path);

}  // namespace bitflock
