#include "bitflock/fleet/launch.h"

#include <fcntl.h>
#include <mpi.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr const char* kTerminalVariable = "BITFLOCK_TERMINAL";
constexpr int kSignalStatus = 128;
constexpr int kNotFoundStatus = 127;

// Runs that share Open MPI's usual folder can remove it under each other as they start and end.
class SessionFolder {
 public:
  SessionFolder() : path_(std::filesystem::temp_directory_path() / "bitflock-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) {
      throw RunError("cannot make '{}' for the workers: {}; set TMPDIR", path_,
                     std::strerror(errno));
    }
  }
  SessionFolder(const SessionFolder&) = delete;
  SessionFolder& operator=(const SessionFolder&) = delete;
  ~SessionFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  [[nodiscard]] const char* path() const { return path_.c_str(); }

 private:
  std::string path_;
};

std::vector<std::string> mpirun_command(int workers, const SessionFolder& session,
                                        const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {BITFLOCK_MPIRUN,
                                      "-n",
                                      std::to_string(workers),
                                      "--allow-run-as-root",
                                      "--oversubscribe",
                                      "--bind-to",
                                      "none",
                                      "--quiet"};
  const auto set = [&](const char* name, const char* value) {
    command.insert(command.end(), {"--mca", name, value});
  };
  set("mpi_yield_when_idle", "1");
  // One host needs only shared memory; probing for networks takes time, and ssh may be missing.
  set("pml", "ob1");
  if (OMPI_MAJOR_VERSION >= 5) {
    set("btl", "self,sm");
  } else {
    set("btl", "self,vader");
    set("plm", "isolated");
    set("orte_tmpdir_base", session.path());
    set("oob_tcp_if_include", "lo");
    // Containers often forbid reading another process's memory.
    set("btl_vader_single_copy_mechanism", "none");
  }
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

[[noreturn]] void become(std::vector<std::string> command, const sigset_t& signal_mask) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setpgid(0, 0);  // Ctrl-C reaches it once, through us
  ::sigprocmask(SIG_SETMASK, &signal_mask, nullptr);
  ::signal(SIGTTOU, SIG_IGN);
  ::dup2(::open("/dev/null", O_RDONLY), STDIN_FILENO);  // it would swallow a script's input
  ::setenv(kTerminalVariable, messages_go_to_terminal() ? "1" : "0", 1);
  std::vector<char*> pointers;
  pointers.reserve(command.size() + 1);
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execv(pointers.front(), pointers.data());
  std::_Exit(kNotFoundStatus);
}

}  // namespace

bool messages_go_to_terminal() {
  const char* told = std::getenv(kTerminalVariable);
  return told != nullptr ? std::string_view(told) == "1" : ::isatty(STDERR_FILENO) == 1;
}

int launch_workers(int workers, const std::vector<std::string>& arguments) {
  sigset_t watched;
  sigset_t previous;
  ::sigemptyset(&watched);
  for (const int number : {SIGINT, SIGTERM, SIGCHLD}) ::sigaddset(&watched, number);
  ::sigprocmask(SIG_BLOCK, &watched, &previous);
  ::signal(SIGCHLD, SIG_DFL);
  const SessionFolder session;
  const pid_t mpirun = ::fork();
  if (mpirun < 0) throw RunError("cannot start workers: {}", std::strerror(errno));
  if (mpirun == 0) become(mpirun_command(workers, session, arguments), previous);

  int stopped_by = 0;
  int result = 0;
  while (::waitpid(mpirun, &result, WNOHANG) == 0) {
    const int number = ::sigwaitinfo(&watched, nullptr);
    if (number != SIGINT && number != SIGTERM) continue;
    stopped_by = number;
    ::kill(mpirun, SIGTERM);
  }
  if (stopped_by != 0) return kSignalStatus + stopped_by;
  if (WIFSIGNALED(result))
    throw RunError("mpirun was ended by signal {}, and the workers with it", WTERMSIG(result));
  const int status = WEXITSTATUS(result);
  if (status <= InputError::kStatus) return status;
  if (status == kNotFoundStatus) throw RunError("cannot run {}; install Open MPI", BITFLOCK_MPIRUN);
  if (status > kSignalStatus && status < kSignalStatus + NSIG) {
    throw RunError(
        "a worker died of signal {} ({}); if memory ran out, lower train.slice or --workers",
        status - kSignalStatus, ::strsignal(status - kSignalStatus));
  }
  throw RunError("mpirun ended with status {}; check that Open MPI works on this host", status);
}

}  // namespace bitflock
