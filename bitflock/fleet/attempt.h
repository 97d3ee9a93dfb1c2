#pragma once

#include "bitflock/fleet/console.h"
#include "bitflock/fleet/launch.h"
#include "bitflock/fleet/roll.h"
#include "bitflock/fleet/signals.h"

namespace bitflock {

struct Ending {
  int status = 0;
  std::string message;
  bool lost = false;  // the workers did not end together and by themselves
  std::string result;
  std::optional<std::string> advice;
};

/// Starts the workers once, and looks after them until all their processes are gone.
Ending attempt(const LaunchPlan& plan, const Placement& placement, const Launched& launched,
               SignalQueue& signals);

}  // namespace bitflock
