// Preloaded into the program, this makes opening a file slow, fail or fatal, so the program needs
// no hooks for tests. The file that FILE_FAULTS names is read at every `open`, and holds one rule:
//
//   WORKER NTH ACTION AMOUNT PATTERN
//
// WORKER is a number, or -1 for all. NTH counts this process's matches from 1; 0 takes every one.
// ACTION is `sleep` (seconds), `fail` (errno) or `raise` (signal). PATTERN is a glob on the path.

#include <fnmatch.h>
#include <linux/fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <string>
#include <thread>

namespace {

int real_open(const char* path, int flags, int mode) {
  return static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

std::string current_rule() {
  const char* path = std::getenv("FILE_FAULTS");
  const int file = path != nullptr ? real_open(path, O_RDONLY, 0) : -1;
  if (file < 0) return "";
  std::array<char, 4096> text{};
  std::ignore = ::read(file, text.data(), text.size() - 1);
  ::close(file);
  return text.data();
}

// Returns the errno to fail with, or 0.
int disturb(const char* path) {
  static std::atomic<int> matches = 0;
  int worker = 0;
  int nth = 0;
  std::string action;
  double amount = 0;
  std::string pattern;
  std::istringstream rule(current_rule());
  if (!std::getline(rule >> worker >> nth >> action >> amount >> std::ws, pattern)) return 0;
  const char* own = std::getenv("OMPI_COMM_WORLD_RANK");
  if (worker >= 0 && std::to_string(worker) != (own != nullptr ? own : "0")) return 0;
  if (::fnmatch(pattern.c_str(), path, 0) != 0 || (++matches != nth && nth != 0)) return 0;
  if (action == "sleep") std::this_thread::sleep_for(std::chrono::duration<double>(amount));
  if (action == "raise") std::raise(static_cast<int>(amount));
  return action == "fail" ? static_cast<int>(amount) : 0;
}

}  // namespace

// On Linux, an optional argument arrives where a fixed one would.
extern "C" int open(const char* path, int flags, int mode) {
  const int error = disturb(path);
  if (error == 0) return real_open(path, flags, mode);
  errno = error;
  return -1;
}
