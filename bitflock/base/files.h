#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace bitflock {

namespace fs = std::filesystem;

/// No file that is read whole may be larger: it is protobuf's limit, and MPI's for one message.
inline constexpr std::uint64_t kMaxFileBytes = (std::uint64_t{1} << 31U) - 1;

/// The whole file. `kind` ("model", "image") says in an InputError what it was meant to be.
std::string read_file(const fs::path& path, std::string_view kind);

/// For a file that holds names: its `decode_text`, which is refused unless it is UTF-8.
std::string read_text(const fs::path& path, std::string_view kind);

std::uint64_t size_of_file(const fs::path& path, std::string_view kind);

/// Exactly `size` bytes, from `offset` on.
std::string read_file_part(const fs::path& path, std::string_view kind, std::uint64_t offset,
                           std::uint64_t size);

/// Replaces the file in one step: a reader, or a crash, finds the old content or the new.
void write_file(const fs::path& path, std::string_view content);
void write_file_in_pieces(const fs::path& path, std::span<const std::string_view> pieces);

/// Follows a file's name until it is complete.
inline constexpr std::string_view kPartialSuffix = ".partial";

void append_to_file(const fs::path& path, std::string_view content);

/// Makes a folder that the user named, with its parents.
void make_output_folder(const fs::path& path);

}  // namespace bitflock
