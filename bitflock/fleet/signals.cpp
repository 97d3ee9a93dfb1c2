#include "bitflock/fleet/signals.h"

#include <poll.h>
#include <sys/signalfd.h>

#include <atomic>
#include <cstdlib>
#include <vector>

namespace bitflock {
namespace {

std::atomic<int> noted = 0;
std::atomic<int> alarm_status = 0;

std::vector<int> stop_signals() {
  std::vector<int> numbers = {SIGINT, SIGTERM, SIGUSR1};
  struct sigaction on_hang_up{};
  ::sigaction(SIGHUP, nullptr, &on_hang_up);
  if (on_hang_up.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);
  return numbers;
}

sigset_t launcher_signals() {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int number : stop_signals()) ::sigaddset(&set, number);
  ::sigaddset(&set, SIGTSTP);
  ::sigaddset(&set, SIGCHLD);
  return set;
}

}  // namespace

void note_stop_signals() {
  for (const int number : stop_signals()) {
    std::signal(number, [](int received) {
      int none = 0;
      noted.compare_exchange_strong(none, received);
    });
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

int noted_stop_signal() { return noted; }

SignalQueue::SignalQueue()
    : queued_(launcher_signals()), queue_(::signalfd(-1, &queued_, SFD_NONBLOCK | SFD_CLOEXEC)) {
  ::sigprocmask(SIG_BLOCK, &queued_, nullptr);
  std::signal(SIGCHLD, SIG_DFL);  // ignored, it would take the children's statuses away
  std::signal(SIGPIPE, SIG_IGN);  // a reader that leaves must not cost the run
}

int SignalQueue::take() const {
  signalfd_siginfo taken{};
  return ::read(descriptor(), &taken, sizeof(taken)) > 0 ? static_cast<int>(taken.ssi_signo) : 0;
}

int SignalQueue::wait_for_stop(std::chrono::milliseconds pause) const {
  pollfd source{descriptor(), POLLIN};
  while (::poll(&source, 1, static_cast<int>(pause.count())) > 0) {
    if (const int number = take(); number != SIGCHLD && number != SIGTSTP) return number;
  }
  return 0;
}

void SignalQueue::release() const { ::sigprocmask(SIG_UNBLOCK, &queued_, nullptr); }

void exit_in(std::chrono::seconds delay, int status) {
  alarm_status = status;
  std::signal(SIGALRM, [](int) { std::_Exit(alarm_status); });
  ::alarm(delay.count());
}

}  // namespace bitflock
