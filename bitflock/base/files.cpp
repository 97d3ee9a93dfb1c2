#include "bitflock/base/files.h"

#include <algorithm>
#include <array>

#include "bitflock/base/activity.h"
#include "bitflock/base/descriptor.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"

namespace bitflock {
namespace {

[[noreturn]] void refuse_file(const fs::path& path, std::string_view kind,
                              std::string_view reason) {
  throw InputError("cannot read {} '{}': {}", kind, path.string(), reason);
}

// A failing disk, a lost server or a full table of open files is not the input's fault.
[[noreturn]] void fail_to_read(const fs::path& path, std::string_view kind, int error) {
  const std::string reason = std::generic_category().message(error);
  if (std::ranges::count(std::array{EIO, ESTALE, ETIMEDOUT, EMFILE, ENFILE, ENOMEM}, error) == 0)
    refuse_file(path, kind, reason);
  throw RunError("cannot read {} '{}': {}", kind, path.string(), reason);
}

[[noreturn]] void fail_to_write(const fs::path& path, const std::string& reason) {
  throw RunError("cannot write '{}': {}", path.string(), reason);
}

}  // namespace

std::uint64_t size_of_file(const fs::path& path, std::string_view kind) {
  const UsingFile use("reading", path);
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) fail_to_read(path, kind, error.value());
  return size;
}

std::string read_file(const fs::path& path, std::string_view kind) {
  return read_file_part(path, kind, 0, size_of_file(path, kind));
}

std::string read_text(const fs::path& path, std::string_view kind) {
  std::string text = decode_text(read_file(path, kind));
  const std::string valid = as_utf8(text);
  const auto broken = std::ranges::mismatch(text, valid).in1;
  if (broken != text.end())
    refuse_file(path, kind,
                fmt::format("line {} is not UTF-8 text; save the file as UTF-8",
                            std::count(text.begin(), broken, '\n') + 1));
  return text;
}

std::string read_file_part(const fs::path& path, std::string_view kind, std::uint64_t offset,
                           std::uint64_t size) {
  if (size > kMaxFileBytes) refuse_file(path, kind, "it is larger than the limit of 2 GiB");
  const std::uint64_t available = size_of_file(path, kind);
  if (offset > available || size > available - offset)
    refuse_file(path, kind, "the file is truncated");
  const UsingFile use("reading", path);
  const Descriptor file(path, O_RDONLY);
  if (!file.is_open()) fail_to_read(path, kind, errno);
  std::string content(size, '\0');
  for (std::uint64_t done = 0; done < size;) {
    const ssize_t got =
        ::pread(file.number(), &content[done], size - done, static_cast<off_t>(offset + done));
    if (got == 0) refuse_file(path, kind, "the file is truncated");
    if (got < 0 && errno != EINTR) fail_to_read(path, kind, errno);
    if (got > 0) done += static_cast<std::uint64_t>(got);
  }
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  write_file_in_pieces(path, {&content, 1});
}

void write_file_in_pieces(const fs::path& path, std::span<const std::string_view> pieces) {
  const UsingFile use("writing", path);
  const fs::path partial = path.string() + std::string(kPartialSuffix);
  const Descriptor file(partial, O_WRONLY | O_CREAT | O_TRUNC);
  const auto write = [&](std::string_view piece) { return write_all(file.number(), piece); };
  if (!std::ranges::all_of(pieces, write) || ::fsync(file.number()) != 0 ||
      ::rename(partial.c_str(), path.c_str()) != 0) {
    const std::string reason = last_error();
    ::unlink(partial.c_str());
    fail_to_write(path, reason);
  }
  // This makes the new name last through a power cut, on the file systems that can do so.
  ::fsync(Descriptor(path.parent_path() / ".", O_RDONLY | O_DIRECTORY).number());
}

void append_to_file(const fs::path& path, std::string_view content) {
  const UsingFile use("writing", path);
  const Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND);
  if (!write_all(file.number(), content)) fail_to_write(path, last_error());
}

void make_output_folder(const fs::path& path) {
  const UsingFile use("making", path);
  std::error_code error;
  fs::create_directories(path, error);
  if (error.value() == ENOSPC || error.value() == EDQUOT) fail_to_write(path, error.message());
  if (error || ::access(path.c_str(), W_OK) != 0)
    throw InputError("cannot use '{}' as the output folder: {}; give another --out", path.string(),
                     error ? error.message() : last_error());
}

}  // namespace bitflock
