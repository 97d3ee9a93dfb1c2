#pragma once

#include <string>
#include <vector>

namespace bitflock {

/// Runs this program as `workers` processes under mpirun, and returns the exit status.
int launch_workers(int workers, const std::vector<std::string>& arguments);

/// Whether the user's standard error is a terminal. A worker's own is a pipe to mpirun.
bool messages_go_to_terminal();

}  // namespace bitflock
