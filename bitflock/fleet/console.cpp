#include "bitflock/fleet/console.h"

#include <cstdlib>
#include <mutex>
#include <sstream>

#include "bitflock/base/descriptor.h"
#include "bitflock/base/error.h"

namespace bitflock {
namespace {

std::mutex writing;
std::mutex advising;
std::string current_advice;

}  // namespace

std::string Launched::spelled() const { return fmt::format("{} {} {:d}", id, attempt, terminal); }

std::optional<Launched> Launched::of_this_process() {
  const char* spelled = std::getenv(kVariable);
  if (spelled == nullptr) return std::nullopt;
  Launched launched;
  std::istringstream(spelled) >> launched.id >> launched.attempt >> launched.terminal;
  return launched;
}

void tell_launcher(const Message& message) {
  static const bool has_launcher = Launched::of_this_process().has_value();
  if (!has_launcher) return;
  const std::scoped_lock lock(writing);
  if (!write_all(STDERR_FILENO, message.framed())) std::_Exit(RunError::kStatus);
}

bool messages_go_to_terminal() {
  const std::optional<Launched> launched = Launched::of_this_process();
  return launched ? launched->terminal : ::isatty(STDERR_FILENO) == 1;
}

void show(std::string_view text) {
  if (Launched::of_this_process()) {
    tell_launcher({Topic::text, std::string(text)});
  } else {
    write_all(STDERR_FILENO, text);
  }
}

void show_line(std::string_view line) {
  show(fmt::format("{}{}\n", messages_go_to_terminal() ? kClearLine : "", line));
}

void show_result(const std::string& result) {
  if (Launched::of_this_process()) {
    tell_launcher({Topic::result, result});
  } else if (!write_all(STDOUT_FILENO, result)) {
    throw RunError("cannot write to standard output: {}", last_error());
  }
}

void set_advice(const std::string& command) {
  tell_launcher({Topic::advice, command});
  const std::scoped_lock lock(advising);
  current_advice = command;
}

void show_end(int status, const std::string& message) {
  if (Launched::of_this_process()) {
    tell_launcher({Topic::end, fmt::format("{}\n{}", status, message)});
  } else if (status != 0) {
    const std::scoped_lock lock(advising);
    show_line(end_text(status, message, current_advice));
  }
}

std::string end_text(int status, const std::string& message, const std::string& advice) {
  const bool resumable = !advice.empty() && status != InputError::kStatus;
  return fmt::format("{}{}{}", status > Stopped::kStatusBase ? "" : "error: ", message,
                     resumable ? "\n  continue with: " + advice : "");
}

}  // namespace bitflock
