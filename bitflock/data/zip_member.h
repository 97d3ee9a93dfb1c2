#pragma once

// The members of zip archives. A directory that is read may claim any size.

#include <zip.h>

#include <cstdint>
#include <optional>
#include <string>

namespace bitflock {

/// Whether an archive of this size could hold what its directory says of the member.
bool could_be_stored(const zip_stat_t& member, std::uint64_t archive_size);

/// Nothing if the member is damaged, or ends early. Only bytes that are really there take memory.
std::optional<std::string> read_member(zip_t* archive, std::uint64_t index, std::uint64_t offset,
                                       std::uint64_t size);

/// An archive of one uncompressed member, with a fixed date.
std::string zip_of(const char* name, const std::string& content);

}  // namespace bitflock
