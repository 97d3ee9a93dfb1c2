#pragma once

// The command that the user starts does no work. It starts the workers, hears from each, and so
// can say what became of one that could not say it itself.

#include <functional>

#include "bitflock/fleet/judge.h"

namespace bitflock {

struct LaunchPlan {
  int workers = 0;    // 0: one, or those of `hosts`
  std::string hosts;  // as --hosts takes them
  int retries = 0;
  Limits limits;                       // until the workers say otherwise
  std::vector<std::string> arguments;  // for this program, as a worker
  std::string advice;                  // the command that resumes, if there is a run already
  /// What a single worker runs, since it needs no mpirun. It does not return.
  std::function<void()> lone_worker;
  /// Called if the workers were ended before they could leave their run in order.
  std::function<void(int status)> after_loss;
};

/// Runs the workers, again after a loss while retries remain, and returns the exit status. No
/// process that it started outlives it.
int launch(const LaunchPlan& plan);

}  // namespace bitflock
