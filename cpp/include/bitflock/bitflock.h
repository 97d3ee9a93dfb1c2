#pragma once

// bitflock's C++ interface. It needs C++17, and nothing but the standard library.
//
// A job runs in processes of its own, as it does from the command line: they own their signals,
// MPI and LibTorch, and a lost worker cannot take the caller with it.

#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

// The CMake package sets this to the program that was installed with it.
#ifndef BITFLOCK_PROGRAM
#define BITFLOCK_PROGRAM "bitflock"
#endif

namespace bitflock {  // NOLINT(modernize-concat-nested-namespaces): that would need C++20
inline namespace v1 {

/// Such as "0.1.0".
const char* version() noexcept;

/// One command line. What is left empty or 0 is not given.
struct Job {
  std::string command;                        // "qat", "eval", ...
  std::string model;                          // a file, or zoo:NAME
  std::vector<std::filesystem::path> inputs;  // run's recipe, predict's images, report's runs, ...
  std::filesystem::path data;
  std::filesystem::path out;                    // also the run that resume continues
  std::map<std::string, std::string> settings;  // {"train.steps", "100"}
  int workers = 0;
  std::vector<std::string> flags;                    // any others, such as {"--device", "cpu"}
  std::filesystem::path program = BITFLOCK_PROGRAM;  // a bare name is looked for on the PATH
  bool force = false;                                // whether files in `out` may be replaced
};

struct Result {
  /// A run's summary.json, or what eval, inspect or --dry-run print with --json; else empty.
  std::string json;
  std::map<std::string, double> metrics;  // of a run's model, or of eval
};

/// The job did not finish. `what()` is the program's message.
class Error : public std::runtime_error {
 public:
  Error(const std::string& message, int exit_status)
      : std::runtime_error(message), exit_status_(exit_status) {}
  /// 1 if the run failed, 2 for bad usage or input, and 128 + signal if it was stopped.
  [[nodiscard]] int exit_status() const noexcept { return exit_status_; }

 private:
  int exit_status_;
};

/// Waits for the job, whose progress goes to `std::cerr`. Threads may each run one at once. If the
/// caller dies, the job saves a checkpoint and stops.
Result run(const Job& job);

}  // namespace v1
}  // namespace bitflock
