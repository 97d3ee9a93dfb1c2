#pragma once

// How Open MPI's launcher is started, and what its words mean.

#include <optional>
#include <vector>

#include "bitflock/base/descriptor.h"

namespace bitflock {

inline constexpr int kMostWorkers = 4096;

/// Which Open MPI several workers would use, or why there is none.
std::string describe_engine();

/// Drops the variables by which mpirun would take itself for a task of srun.
void leave_outer_job();

struct Host {
  std::string name;
  int workers;
  bool operator==(const Host&) const = default;
};

/// From "a:4,b:4". This host comes first if it is among them, so that it gets the run folder.
std::vector<Host> parse_hosts(std::string_view list);
bool are_all_here(const std::vector<Host>& hosts);

/// A folder for the files that workers share. Runs that share Open MPI's usual one can remove it
/// under each other, and a killed mpirun leaves its files behind.
class SessionFolder {
 public:
  /// Also removes what killed commands have left in `parent`.
  explicit SessionFolder(const std::filesystem::path& parent);
  SessionFolder(const SessionFolder&) = delete;
  SessionFolder& operator=(const SessionFolder&) = delete;
  ~SessionFolder();
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
  std::optional<Descriptor> in_use_;
};

/// The command that starts this program as workers. It must outlive them.
class MpirunCommand {
 public:
  /// Without `hosts`, all `workers` run here.
  MpirunCommand(int workers, const std::vector<Host>& hosts,
                const std::vector<std::string>& arguments);
  [[nodiscard]] const std::vector<std::string>& words() const { return words_; }

 private:
  void set(const char* name, const std::string& value);
  void set_for_launcher(const char* name, const std::string& value);
  void keep_to_this_host();

  std::vector<std::string> words_;
  std::optional<SessionFolder> files_;
  std::optional<SessionFolder> shared_memory_;
};

/// What mpirun wrote about a job that it ended.
struct MpirunReport {
  std::optional<int> killed_worker;
  int signal = 0;  // 0 if only its exit status says which
  std::string lost_host;
  std::string excerpt;  // its first lines, indented, each after a line break

  static MpirunReport of(const std::string& text);
};

}  // namespace bitflock
