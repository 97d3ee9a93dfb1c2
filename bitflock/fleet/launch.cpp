#include "bitflock/fleet/launch.h"

#include <random>

#include "bitflock/base/error.h"
#include "bitflock/fleet/attempt.h"

namespace bitflock {
namespace {

Placement placement_of(const LaunchPlan& plan) {
  if (plan.hosts.empty()) return {std::max(plan.workers, 1)};
  Placement placement{0, parse_hosts(plan.hosts)};
  for (const Host& host : placement.hosts) placement.workers += host.workers;
  if (plan.workers > 0 && plan.workers != placement.workers)
    throw InputError("--workers {} does not match the {} of --hosts; leave it out", plan.workers,
                     placement.workers);
  if (are_all_here(placement.hosts)) placement.hosts.clear();
  return placement;
}

}  // namespace

int launch(const LaunchPlan& plan) {
  using namespace std::chrono_literals;
  const Placement placement = placement_of(plan);
  SignalQueue signals;
  std::random_device entropy;  // only tells this command from others; no result depends on it
  Launched launched{fmt::format("{:08x}{:08x}", entropy(), entropy()), 0,
                    messages_go_to_terminal()};
  std::string advice = plan.advice;
  Ending ending;
  while (true) {
    ending = attempt(plan, placement, launched, signals);
    advice = ending.advice.value_or(advice);
    if (!ending.lost || ending.status != RunError::kStatus || launched.attempt == plan.retries)
      break;
    show_line(fmt::format("warning: {}\n  trying again ({} of {})", ending.message,
                          ++launched.attempt, plan.retries));
    // Whatever took the worker may need a while to pass.
    const auto pause = 500ms * (1 << std::min(launched.attempt - 1, 6));
    if (const int number = signals.wait_for_stop(pause); number != 0) {
      const Stopped stopped(number);
      ending = {stopped.exit_status(), stopped.what(), true};
      break;
    }
  }
  if (ending.status != 0) show_line(end_text(ending.status, ending.message, advice));
  if (ending.lost && !advice.empty()) {
    exit_in(2s, ending.status);  // the run's disk may be what failed
    plan.after_loss(ending.status);
  }
  if (!write_all(STDOUT_FILENO, ending.result))
    throw RunError("cannot write to standard output: {}", last_error());
  return ending.status;
}

}  // namespace bitflock
