#pragma once

#include <fmt/format.h>

#include <csignal>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace bitflock {

/// A failure whose message is meant for the user: it names the cause and says what to do.
class Error : public std::runtime_error {
 public:
  Error(int exit_status, const std::string& message)
      : std::runtime_error(message), exit_status_(exit_status) {}
  [[nodiscard]] int exit_status() const { return exit_status_; }

 private:
  int exit_status_;
};

template <int Status>
class ErrorWithStatus : public Error {
 public:
  static constexpr int kStatus = Status;
  template <class... Args>
  explicit ErrorWithStatus(fmt::format_string<Args...> format, Args&&... args)
      : Error(Status, fmt::format(format, std::forward<Args>(args)...)) {}
};

/// The run failed although its input was acceptable.
using RunError = ErrorWithStatus<1>;
/// Bad usage or bad input.
using InputError = ErrorWithStatus<2>;

/// A signal stopped the run.
class Stopped : public Error {
 public:
  static constexpr int kStatusBase = 128;
  explicit Stopped(int signal)
      : Error(kStatusBase + signal, fmt::format("stopped by {}", name_of(signal))) {}

 private:
  // sigabbrev_np is newer than the oldest glibc that the wheel serves.
  static const char* name_of(int signal) {
    switch (signal) {
      case SIGINT:
        return "SIGINT";
      case SIGHUP:
        return "SIGHUP";
      case SIGUSR1:
        return "SIGUSR1";
      default:
        return "SIGTERM";
    }
  }
};

/// The first line of an exception's text. LibTorch appends a stack trace to its own.
inline std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

/// Whether this is one of the ways in which C++, LibTorch, oneDNN and CUDA say that memory ran out.
inline bool means_out_of_memory(const std::exception& error) {
  const std::string text = first_line(error);
  // A thread's stack is memory too.
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return (system != nullptr && system->code() == std::errc::resource_unavailable_try_again) ||
         text == "std::bad_alloc" || text.find("allocate memory") != std::string::npos ||
         text.find("out of memory") != std::string::npos ||
         text == "could not create a primitive" || text == "could not execute a primitive";
}

/// CUDA reports a failure at some later call, which is not its cause.
inline bool means_gpu_failure(const std::exception& error) {
  const std::string text = first_line(error);
  return text.starts_with("CUDA error") || text.starts_with("cuDNN error");
}

/// Fewer threads leave the result as it is, so a run can be resumed with them.
inline constexpr std::string_view kMemoryAdvice =
    "use fewer --threads or workers on a host, or start again with a lower train.slice";

inline std::string_view memory_advice(const std::exception& error) {
  if (!first_line(error).starts_with("CUDA")) return kMemoryAdvice;
  return "the GPU is full: end what else uses it (see nvidia-smi), give each worker its own, or "
         "start again with a lower train.slice";
}

/// Any exception, as the user is told of it.
inline Error as_error(const std::exception& error) {
  if (const auto* known = dynamic_cast<const Error*>(&error)) return *known;
  if (means_out_of_memory(error)) return RunError("out of memory; {}", memory_advice(error));
  return RunError("{}", first_line(error));
}

}  // namespace bitflock
