#pragma once

#include <exception>
#include <string>
#include <vector>

#include "bitflock/base/files.h"
#include "bitflock/base/settings.h"

namespace bitflock {

/// What the user asked for.
struct Job {
  std::string command;
  std::string model;                // a file, or zoo:NAME
  std::vector<std::string> inputs;  // of predict
  std::string data;
  std::string out;
  bool force = false;
  bool json = false;
  Settings settings;
};

/// Where a job runs. None of this changes its result on one kind of device.
struct Resources {
  int workers = 0;  // 0: one, or as many as the launcher started
  int threads = 0;  // 0: the host's cores, shared among its workers
  std::string device = "cpu";
};

/// Does the job as one worker, or starts its workers with these command-line `arguments`. Results
/// go to standard output and messages to standard error. Returns the exit status.
int execute(const Job& job, const Resources& resources, const std::vector<std::string>& arguments);

/// Prints an error from before any job, once even under mpirun, and returns the exit status.
int report_early_failure(const std::exception& error);

}  // namespace bitflock
