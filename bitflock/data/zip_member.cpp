#include "bitflock/data/zip_member.h"

#include <algorithm>
#include <memory>

namespace bitflock {

bool could_be_stored(const zip_stat_t& member, std::uint64_t archive_size) {
  constexpr std::uint64_t kBestDeflation = 1032;
  if (member.comp_size > archive_size) return false;
  if (member.comp_method == ZIP_CM_STORE) return member.size == member.comp_size;
  return member.comp_method != ZIP_CM_DEFLATE || member.size / kBestDeflation <= member.comp_size;
}

std::optional<std::string> read_member(zip_t* archive, std::uint64_t index, std::uint64_t offset,
                                       std::uint64_t size) {
  constexpr std::uint64_t kFirstPiece = 1U << 20U;
  zip_stat_t member{};
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, index, 0),
                                                                zip_fclose);
  if (!file || zip_stat_index(archive, index, 0, &member) != 0) return std::nullopt;
  const bool can_seek = member.comp_method == ZIP_CM_STORE;
  if (can_seek && offset > 0 && zip_fseek(file.get(), offset, SEEK_SET) != 0) return std::nullopt;
  const std::uint64_t skipped = can_seek ? 0 : offset;
  std::string bytes;
  while (bytes.size() < skipped + size) {
    const std::uint64_t done = bytes.size();
    const std::uint64_t piece = std::min(skipped + size - done, std::max(done, kFirstPiece));
    bytes.resize(done + piece);
    if (zip_fread(file.get(), &bytes[done], piece) != static_cast<zip_int64_t>(piece))
      return std::nullopt;
  }
  bytes.erase(0, skipped);
  return bytes;
}

std::string zip_of(const char* name, const std::string& content) {
  constexpr zip_uint16_t kFirstDay = 33;
  const std::unique_ptr<zip_source_t, decltype(&zip_source_free)> file(
      zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  zip_t* archive = zip_open_from_source(file.get(), ZIP_TRUNCATE, nullptr);
  if (archive == nullptr) throw std::bad_alloc();
  zip_source_keep(file.get());
  zip_file_add(archive, name, zip_source_buffer(archive, content.data(), content.size(), 0), 0);
  zip_set_file_compression(archive, 0, ZIP_CM_STORE, 0);
  zip_file_set_dostime(archive, 0, 0, kFirstDay, 0);
  zip_stat_t whole{};
  if (zip_close(archive) != 0 || zip_source_stat(file.get(), &whole) != 0 ||
      zip_source_open(file.get()) != 0)
    throw std::bad_alloc();
  std::string bytes(whole.size, '\0');
  zip_source_read(file.get(), bytes.data(), bytes.size());
  return bytes;
}

}  // namespace bitflock
