#include "bitflock/fleet/watch.h"

#include <cstdlib>
#include <future>
#include <thread>

#include "bitflock/base/error.h"
#include "bitflock/fleet/console.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/processes.h"
#include "bitflock/fleet/signals.h"
#include "bitflock/fleet/ticks.h"
#include "bitflock/fleet/transport.h"

namespace bitflock {
namespace {

// On a host that is cut off, Open MPI's daemon would keep calling home for a quarter of an hour.
void end_own_daemon() {
  const pid_t parent = ::getppid();
  const std::string name = process_name(parent);
  if (name == "orted" || name == "prted") ::kill(parent, SIGKILL);
}

void call_with_patience(const std::function<void()>& action, std::chrono::milliseconds limit) {
  std::packaged_task<void()> task(action);
  const std::future<void> done = task.get_future();
  try {
    std::thread(std::move(task)).detach();
    done.wait_for(limit);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the exit releases it too
  }
}

}  // namespace

Watch& Watch::get() {
  static Watch& only = *new Watch;  // its thread outlives every destructor
  return only;
}

Watch::Watch()
    : own_(rank_in_job().value_or(0)),
      host_(host_name()),
      limits_(Limits::of(Settings())),
      judge_(0, {host_}),
      joining_(rank_in_job().has_value()) {
  std::thread([this] { keep_watching(); }).detach();
}

void Watch::set_limits(const Limits& limits) {
  const std::scoped_lock lock(mutex_);
  limits_ = limits;
}

void Watch::joined(std::vector<std::string> hosts, std::function<void()> abort_job) {
  const std::scoped_lock lock(mutex_);
  judge_ = Judge(own_, std::move(hosts));
  abort_job_ = std::move(abort_job);
  joining_ = false;
}

void Watch::before_ending(std::function<void()> release) {
  const std::scoped_lock lock(mutex_);
  release_ = std::move(release);
}

void Watch::leaving(int status) {
  const std::scoped_lock lock(mutex_);
  agreed_status_ = status;
  seconds_in_phase_ = 0;
}

Beat Watch::own_beat() {
  const std::scoped_lock lock(mutex_);
  Beat beat = judge_.own_beat();
  if (ending_) beat.state = Beat::State::ending;
  return beat;
}

double Watch::beat_interval() {
  const std::scoped_lock lock(mutex_);
  return ending_ ? 0 : limits_.beat_interval(judge_.worker_count());
}

void Watch::hear(int worker, const Beat& beat) {
  const std::scoped_lock lock(mutex_);
  judge_.hear(worker, beat);
}

void Watch::keep_watching() {
  name_this_thread("watch");
  Ticks ticks;
  double until_pulse = 0;
  while (true) {
    std::this_thread::sleep_for(Ticks::kLength);
    const double seconds = ticks.next();
    try {
      if (const auto verdict = look(seconds)) end_run(*verdict);
      until_pulse -= seconds;
      if (until_pulse > 0) continue;
      until_pulse = beat_interval();
      std::unique_lock lock(mutex_);
      const Message pulse{Topic::pulse, fmt::format("{}\n{}\n{}\n{}", own_, limits_.timeout, host_,
                                                    judge_.own_beat().doing.data())};
      lock.unlock();
      tell_launcher(pulse);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the work will report it
    }
  }
}

std::optional<std::string> Watch::look(double seconds) {
  std::unique_lock lock(mutex_);
  judge_.tick(seconds, current_activity());
  seconds_in_phase_ += seconds;
  if (agreed_status_) {
    if (seconds_in_phase_ > limits_.timeout + 1) std::_Exit(*agreed_status_);
    return std::nullopt;
  }
  if (joining_) {
    // Only a launcher can tell who is missing, so it gets the time to.
    const double limit = Launched::of_this_process() ? limits_.start_up() + 5 : limits_.timeout + 1;
    if (seconds_in_phase_ < limit + (own_ == 0 ? 0 : 2)) return std::nullopt;
    return fmt::format(
        "{} waited in vain for the other workers to start; check that all hosts reach each other, "
        "or raise fleet.timeout",
        worker_name(own_, host_));
  }
  if (auto verdict = judge_.verdict(limits_)) return verdict;
  const std::optional<std::string> warning = judge_.warning(limits_);
  lock.unlock();
  if (warning) show_line(*warning);
  return std::nullopt;
}

void Watch::end_run(const std::string& verdict) {
  using namespace std::chrono_literals;
  exit_in(4s, RunError::kStatus);  // anything below may block
  std::unique_lock lock(mutex_);
  const bool speaks = !std::exchange(ending_, true) && !verdict.empty();
  const std::function<void()> abort_job = abort_job_;
  const std::function<void()> release = std::exchange(release_, nullptr);
  lock.unlock();
  if (release) call_with_patience(release, 500ms);
  if (Launched::of_this_process()) {
    if (speaks) tell_launcher({Topic::verdict, verdict});
    std::this_thread::sleep_for(1s);  // a launcher within reach ends us sooner
    end_own_daemon();
  } else {
    if (speaks) show_end(RunError::kStatus, verdict);
    // The others must hear of it first, or they would find a fault of their own in our silence.
    std::this_thread::sleep_for(speaks ? 3 * Ticks::kLength : 1s);
    if (speaks && abort_job) abort_job();
  }
  std::_Exit(RunError::kStatus);
}

}  // namespace bitflock
