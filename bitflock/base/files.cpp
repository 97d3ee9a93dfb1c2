#include "bitflock/base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

bool write_all(const Descriptor& file, std::string_view content) {
  while (file.is_open() && !content.empty()) {
    const ssize_t written = ::write(file.number(), content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) content.remove_prefix(static_cast<std::size_t>(written));
  }
  return file.is_open();
}

[[noreturn]] void refuse(const fs::path& path, std::string_view kind, std::string_view reason) {
  throw InputError("cannot read {} '{}': {}", kind, path.string(), reason);
}

std::uint64_t size_of(const fs::path& path, std::string_view kind) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) refuse(path, kind, error.message());
  return size;
}

}  // namespace

std::string read_file(const fs::path& path, std::string_view kind) {
  return read_file_part(path, kind, 0, size_of(path, kind));
}

std::string read_file_part(const fs::path& path, std::string_view kind, std::uint64_t offset,
                           std::uint64_t size) {
  if (size > kMaxFileBytes) refuse(path, kind, "it is larger than the limit of 2 GiB");
  const std::uint64_t available = size_of(path, kind);
  if (offset > available || size > available - offset) refuse(path, kind, "the file is truncated");
  const Descriptor file(path, O_RDONLY);
  if (!file.is_open()) refuse(path, kind, last_error());
  std::string content(size, '\0');
  for (std::uint64_t done = 0; done < size;) {
    const ssize_t got =
        ::pread(file.number(), &content[done], size - done, static_cast<off_t>(offset + done));
    if (got == 0) refuse(path, kind, "the file is truncated");
    if (got < 0 && errno != EINTR) refuse(path, kind, last_error());
    if (got > 0) done += static_cast<std::uint64_t>(got);
  }
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  const fs::path partial = path.string() + ".partial";
  const Descriptor file(partial, O_WRONLY | O_CREAT | O_TRUNC);
  if (!write_all(file, content) || ::fsync(file.number()) != 0 ||
      ::rename(partial.c_str(), path.c_str()) != 0) {
    const std::string reason = last_error();
    ::unlink(partial.c_str());
    throw RunError("cannot write '{}': {}", path.string(), reason);
  }
}

void append_to_file(const fs::path& path, std::string_view content) {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND);
  if (!write_all(file, content)) {
    throw RunError("cannot write '{}': {}", path.string(), last_error());
  }
}

void make_output_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error || ::access(path.c_str(), W_OK) != 0) {
    throw InputError("cannot use '{}' as the output folder: {}; give another --out", path.string(),
                     error ? error.message() : last_error());
  }
}

}  // namespace bitflock
