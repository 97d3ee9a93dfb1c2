#include "bitflock/fleet/roll.h"

#include <fmt/ranges.h>
#include <sys/wait.h>

#include <algorithm>
#include <sstream>

#include "bitflock/base/error.h"
#include "bitflock/fleet/machine.h"

namespace bitflock {

Roll::Roll(const Placement& placement, const Limits& limits) : limits_(limits) {
  for (const Host& host : placement.hosts) {
    workers_.insert(workers_.end(), host.workers, {host.name});
    if (!are_all_here({host})) other_hosts_.push_back(host.name);
  }
  workers_.resize(placement.workers, {host_name()});
}

std::string Roll::name(std::size_t worker) const {
  return worker_name(static_cast<int>(worker), workers_[worker].host);
}

void Roll::hear(const std::string& pulse) {
  std::istringstream lines(pulse);
  std::size_t number = 0;
  double timeout = 0;
  Worker worker{.heard = true};
  lines >> number >> timeout >> worker.host >> std::ws;
  if (!std::getline(lines, worker.doing, '\0') || number >= workers_.size()) return;
  workers_[number] = std::move(worker);
  if (number == 0) limits_.timeout = timeout;
}

void Roll::tick(double seconds) {
  for (Worker& worker : workers_) worker.silence += seconds;
}

bool Roll::all_heard() const { return std::ranges::all_of(workers_, &Worker::heard); }

bool Roll::start_is_late() const {
  return std::ranges::any_of(workers_, [&](const Worker& worker) {
    return !worker.heard && worker.silence > limits_.timeout;
  });
}

std::optional<std::string> Roll::verdict(bool frozen) const {
  const auto is_quiet = [&](const Worker& w) { return w.silence > limits_.timeout / 2; };
  const auto quiet = std::ranges::count_if(workers_, is_quiet);
  for (std::size_t number = 0; number < workers_.size(); ++number) {
    const Worker& worker = workers_[number];
    const double limit = worker.heard || frozen ? limits_.timeout : limits_.start_up();
    if (worker.silence <= limit) continue;
    // mpirun starts no worker until every host has answered, and does not say which has not.
    const bool none_started = std::ranges::none_of(workers_, &Worker::heard);
    if (none_started && !other_hosts_.empty()) {
      return fmt::format(
          "no worker started in {:g} s, since one of these hosts does not answer: {}; try each "
          "with 'bitflock doctor --hosts HOST'",
          limit, fmt::join(other_hosts_, ", "));
    }
    return silence_verdict(name(number), limit, worker.doing, quiet - 1);
  }
  return std::nullopt;
}

std::string Roll::killed(int worker, int signal) const {
  if (signal == 0)
    return fmt::format("{} was killed while {}", name(worker), workers_[worker].doing);
  const std::string cause = fmt::format("{} was killed by signal {} ({}) while {}", name(worker),
                                        signal, ::strsignal(signal), workers_[worker].doing);
  // That is how the kernel ends a process when memory runs out.
  return signal == SIGKILL ? fmt::format("{}; if it ran out of memory, {}", cause, kMemoryAdvice)
                           : cause;
}

std::string Roll::explain(const MpirunReport& report, int wait_status) const {
  if (report.killed_worker && *report.killed_worker < std::ssize(workers_)) {
    const int by_status = std::max(0, WEXITSTATUS(wait_status) - Stopped::kStatusBase);
    return killed(*report.killed_worker, report.signal != 0 ? report.signal : by_status);
  }
  const auto lost = std::ranges::find_if(workers_, [&](const Worker& worker) {
    return worker.host == report.lost_host || worker.host.starts_with(report.lost_host + ".");
  });
  if (lost != workers_.end()) {
    return fmt::format("{} was lost with its host while {}", name(lost - workers_.begin()),
                       lost->doing);
  }
  if (WIFSIGNALED(wait_status)) {
    return fmt::format("mpirun was killed by signal {}, and the workers with it, while {}",
                       WTERMSIG(wait_status), workers_.front().doing);
  }
  if (!all_heard()) {
    return fmt::format("the workers could not be started; 'bitflock doctor' checks the install{}",
                       report.excerpt);
  }
  return fmt::format("the workers ended with status {} while {}{}", WEXITSTATUS(wait_status),
                     workers_.front().doing, report.excerpt);
}

}  // namespace bitflock
