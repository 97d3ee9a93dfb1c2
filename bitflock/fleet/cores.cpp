#include "bitflock/fleet/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

namespace bitflock {
namespace {

int cores_allowed(pid_t process) {
  cpu_set_t allowed;
  if (::sched_getaffinity(process, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace

int cores_for_worker(int local_workers) {
  // A launcher may have bound each worker to cores of its own, out of those that it has itself.
  const int own = cores_allowed(0);
  int shared = std::max(own, cores_allowed(::getppid()));
  double quota = 0;
  double period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    shared = std::min(shared, static_cast<int>(std::ceil(quota / period)));
  }
  return std::clamp(shared / local_workers, 1, own);
}

}  // namespace bitflock
