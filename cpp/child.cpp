#include "cpp/child.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include "cpp/include/bitflock/bitflock.h"

#include <array>
#include <csignal>
#include <iostream>
#include <optional>
#include <sstream>

#include "bitflock/base/descriptor.h"

namespace bitflock::api {
namespace {

constexpr int kFailed = 1;
constexpr int kCannotStart = 127;
constexpr int kSignalBase = 128;

int checked(int result) {
  if (result < 0) throw Error("cannot start bitflock: " + last_error(), kFailed);
  return result;
}

// The caller may have other threads, so nothing here allocates.
[[noreturn]] void become(const std::vector<char*>& words, pid_t parent, int output, int messages) {
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  std::signal(SIGTERM, SIG_DFL);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (::getppid() == parent && ::dup2(output, STDOUT_FILENO) >= 0 &&
      ::dup2(messages, STDERR_FILENO) >= 0)
    ::execvp(words.front(), words.data());
  ::_exit(kCannotStart);
}

std::string read_to_end(int descriptor, std::ostream* echo) {
  std::string all;
  std::array<char, 4096> piece{};
  while (const ssize_t got = ::read(descriptor, piece.data(), piece.size())) {
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) break;
    all.append(piece.data(), got);
    if (echo != nullptr) echo->write(piece.data(), got).flush();
  }
  return all;
}

// All from the last verdict on, or else all there is, such as the loader's complaint.
std::string message_in(const std::string& messages) {
  constexpr std::string_view kError = "error: ";
  std::string message;
  std::istringstream lines(messages);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kError)) {
      message = line.substr(kError.size());
    } else if (line.starts_with("stopped by SIG") || message.empty()) {
      message = line;
    } else {
      message += "\n" + line;
    }
  }
  return message;
}

Error failure_of(const std::string& program, int wait_status, const std::string& messages) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    return {"bitflock was ended by signal " + std::to_string(signal), kSignalBase + signal};
  }
  const int status = WEXITSTATUS(wait_status);
  if (status == kCannotStart && messages.empty())
    return {"cannot run '" + program + "'; install bitflock, or set Job::program", kFailed};
  return {message_in(messages), status == kCannotStart ? kFailed : status};
}

}  // namespace

std::string output_of(std::vector<std::string> words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  // A file cannot fill up while we read the messages.
  const Descriptor output(checked(::memfd_create("output", MFD_CLOEXEC)));
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC));
  const Descriptor reading(ends[0]);
  std::optional<Descriptor> writing(ends[1]);
  const pid_t parent = ::getpid();
  const pid_t child = checked(::fork());
  if (child == 0) become(pointers, parent, output.number(), ends[1]);
  writing.reset();

  const std::string messages = read_to_end(reading.number(), &std::cerr);
  int wait_status = 0;
  while (::waitpid(child, &wait_status, 0) < 0) {
    if (errno != EINTR)
      throw Error("cannot learn how bitflock ended; SIGCHLD must not be ignored", kFailed);
  }
  if (wait_status != 0) throw failure_of(words.front(), wait_status, messages);
  ::lseek(output.number(), 0, SEEK_SET);
  return read_to_end(output.number(), nullptr);
}

}  // namespace bitflock::api
