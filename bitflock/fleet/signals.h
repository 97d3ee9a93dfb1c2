#pragma once

#include <chrono>
#include <csignal>

#include "bitflock/base/descriptor.h"

namespace bitflock {

// SIGINT, SIGTERM, SIGUSR1 and, except under nohup, SIGHUP ask a run to save its work and stop.

/// For a worker: from now on those signals are only noted, and a failing write gives an error, not
/// a signal.
void note_stop_signals();
/// The first that arrived, or 0.
int noted_stop_signal();

/// For a launcher: those signals, SIGTSTP and SIGCHLD wait here until it takes them.
class SignalQueue {
 public:
  SignalQueue();

  /// Readable while a signal waits.
  [[nodiscard]] int descriptor() const { return queue_.number(); }
  /// The next signal, or 0.
  [[nodiscard]] int take() const;
  /// Returns the signal that asks to stop, or 0 after the pause.
  [[nodiscard]] int wait_for_stop(std::chrono::milliseconds pause) const;
  /// Lets a child process receive signals as usual.
  void release() const;

 private:
  sigset_t queued_;
  Descriptor queue_;
};

/// Ends this process after so long, whatever it is waiting for.
void exit_in(std::chrono::seconds delay, int status);

}  // namespace bitflock
