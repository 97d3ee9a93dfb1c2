#include <malloc.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "bitflock/base/error.h"
#include "bitflock/fleet/launch.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/progress_display.h"

namespace bitflock {
namespace {

// Each slice frees what the next one needs. Handing that back to the system, as glibc does with
// large blocks, would cost a page fault for every 4 kB.
void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  ::mallopt(M_TOP_PAD, 64 << 20);  // so that a thread's emptied heaps stay mapped too
}

void exit_on_signals() {
  constexpr int kSignalStatus = 128;
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int received) { std::_Exit(kSignalStatus + received); });
  }
}

}  // namespace

int execute(const Job& job, const Resources& resources, const std::vector<std::string>& arguments) {
  static const std::map<std::string, std::string (*)(const Job&, Fleet&, Progress&)> commands = {
      {"train", run_train}, {"calibrate", run_calibrate}, {"qat", run_qat},
      {"eval", run_eval},   {"predict", run_predict},     {"inspect", run_inspect},
  };
  if (resources.workers > 1 && !started_by_launcher())
    return launch_workers(resources.workers, arguments);
  keep_freed_memory();
  exit_on_signals();

  Fleet fleet(join_job(), resources.threads);
  ProgressDisplay display(std::cerr, messages_go_to_terminal());
  const auto program = [&] {
    if (resources.workers > 0) fleet.require_workers(resources.workers);
    if (resources.device != "cpu")
      throw InputError("this build has no CUDA support; use --device cpu");
    const std::string result = commands.at(job.command)(job, fleet, fleet.voice(display));
    fleet.once([&] {
      if (!(std::cout << result << std::flush)) throw RunError("cannot write to standard output");
    });
  };
  return fleet.run(program, [&](const std::string& message) { display.note("error: " + message); });
}

int report_early_failure(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  const Error failure = known != nullptr ? *known : RunError("{}", first_line(error));
  return Fleet(join_job(), 1)
      .run([&] { throw Error(failure); },
           [](const std::string& message) { std::cerr << "error: " + message + "\n"; });
}

}  // namespace bitflock
