#pragma once

// A worker's way to the user: through its launcher, or directly under the user's own mpirun.

#include <optional>

#include "bitflock/fleet/message.h"

namespace bitflock {

/// What our launcher tells its workers, in the environment.
struct Launched {
  static constexpr const char* kVariable = "BITFLOCK_LAUNCH";

  std::string id;  // the same for all attempts of one command
  int attempt = 0;
  bool terminal = false;

  [[nodiscard]] std::string spelled() const;
  /// Nothing unless our launcher started this process.
  static std::optional<Launched> of_this_process();
};

/// Does nothing without a launcher, and ends this process if the launcher is gone.
void tell_launcher(const Message& message);

/// Whether the user's standard error is a terminal.
bool messages_go_to_terminal();

inline constexpr std::string_view kClearLine = "\r\x1b[K";

/// Text for standard error, as it is.
void show(std::string_view text);
/// A line of its own, even where a progress bar is drawn.
void show_line(std::string_view line);
void show_result(const std::string& result);

/// The command that would continue the run; empty if none would.
void set_advice(const std::string& command);

/// Says why the run ended. Only one worker does.
void show_end(int status, const std::string& message);

/// The last words of a command that did not succeed.
std::string end_text(int status, const std::string& message, const std::string& advice);

}  // namespace bitflock
