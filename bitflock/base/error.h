#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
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

/// The first line of an exception's text. LibTorch appends a stack trace to its own.
inline std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace bitflock
