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
  std::vector<std::string> inputs;  // of predict, encode, decode and report
  std::string data;
  std::string recipe;  // of run
  std::string out;     // the run folder, also of resume
  bool force = false;
  bool json = false;
  bool dry_run = false;
  bool is_resumed = false;             // of a stage: its input was accepted when the run began
  bool is_final = true;                // of a stage: no later one goes on from its result
  std::vector<std::string> sweeps;     // each as key=a,b,c
  Settings::Changes given;             // on the command line
  Settings settings{given};            // those, and the defaults
  std::string resume_command;          // as the user would type it
  std::vector<std::string> arguments;  // of the command line
};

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
