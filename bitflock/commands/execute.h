#pragma once

#include "bitflock/base/job.h"

namespace bitflock {

/// Where a job runs. None of this changes its result on one kind of device.
struct Resources {
  int workers = 0;  // 0: one, or those of the hosts, or as many as mpirun started
  int threads = 0;  // 0: the host's cores, shared among its workers
  std::string hosts;
  int retries = 0;
  std::string device;  // empty: GPUs, if all workers have one
};

/// Starts the job's workers with these command-line `arguments`, or is one of them. Results go to
/// standard output and messages to standard error. Returns the exit status.
int execute(Job job, const Resources& resources, const std::vector<std::string>& arguments);

/// Prints an error from before any job, once even under mpirun, and returns the exit status.
int report_early_failure(const std::exception& cause);

}  // namespace bitflock
