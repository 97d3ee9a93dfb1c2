#include "bitflock/base/digest.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

namespace bitflock {

std::string digest(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::string digest_of_file(const fs::path& path, std::string_view kind) {
  constexpr std::uint64_t kPiece = std::uint64_t{1} << 22U;  // checkpoints depend on this size
  const std::uint64_t size = size_of_file(path, kind);
  std::string pieces;
  for (std::uint64_t offset = 0; offset < size; offset += kPiece)
    pieces += digest(read_file_part(path, kind, offset, std::min(kPiece, size - offset)));
  return digest(pieces);
}

}  // namespace bitflock
