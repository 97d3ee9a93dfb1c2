#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/fleet/judge.h"

namespace bitflock {

/// Makes this process a worker: it is watched, joins the others if there are any, runs the program
/// with them, and exits with the status that they agree on.
[[noreturn]] void serve(const Limits& limits, int threads,
                        const std::function<void(Fleet&)>& program);

/// For a program that learns its limits only later, from a recipe.
void set_limits(Fleet& fleet, const Limits& limits);

/// Whether mpirun or srun started this process as one of a job's.
bool is_part_of_job();

/// Refuses to be one of several copies that srun started without joining them.
void refuse_unjoined_tasks();

}  // namespace bitflock
