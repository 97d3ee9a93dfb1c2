#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

namespace bitflock {

std::string process_name(pid_t process);
/// As `top -H` and debuggers show it.
void name_this_thread(const char* name);

/// All processes that this one starts from now on, and those that they start. Orphans stay among
/// them, since this process adopts them.
class Descendants {
 public:
  struct Process {
    pid_t id;
    bool stopped;
  };

  Descendants();
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;
  /// Kills them, and waits until they are gone.
  ~Descendants();

  [[nodiscard]] std::vector<Process> list() const;

 private:
  std::set<pid_t> inherited_;  // such as the tee of a shell's 2> >(tee log)
};

}  // namespace bitflock
