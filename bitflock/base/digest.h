#pragma once

// Checksums against accidents, not against forgery: XXH3's 64 bits, as 16 hexadecimal digits.

#include "bitflock/base/files.h"

namespace bitflock {

std::string digest(std::string_view bytes);

/// For a file of any size. `kind` is as in `read_file`.
std::string digest_of_file(const fs::path& path, std::string_view kind);

}  // namespace bitflock
