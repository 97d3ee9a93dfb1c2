#include "bitflock/fleet/mpirun.h"

#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "bitflock/base/error.h"
#include "bitflock/base/files.h"
#include "bitflock/base/text.h"
#include "bitflock/device/gpu.h"
#include "bitflock/fleet/console.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/fleet/mpi_library.h"

namespace bitflock {
namespace {

constexpr std::string_view kSessionPrefix = "bitflock-session-";

// The name goes to ssh, which must not take it for an option or hand it to a shell.
bool is_host_name(std::string_view name) {
  return !name.empty() && name.front() != '-' && shell_quoted(name) == name &&
         name.find_first_of("+/=") == std::string_view::npos;
}

bool is_this_host(const Host& host) {
  const std::string own = host_name();
  return host.name == "localhost" || host.name == "127.0.0.1" || host.name == own ||
         own.starts_with(host.name + ".") || host.name.starts_with(own + ".");
}

void remove_abandoned_sessions(const fs::path& parent) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, ignored)) {
    if (!entry.path().filename().native().starts_with(kSessionPrefix)) continue;
    // A new one is not locked yet.
    const auto made = entry.last_write_time(ignored);
    if (made > fs::file_time_type::clock::now() - std::chrono::minutes(1)) continue;
    const Descriptor folder(entry.path(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    if (::flock(folder.number(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry.path(), ignored);
  }
}

// Version 5 starts processes through PRRTE, which has its own names for the options.
bool has_prrte() { return !Mpi::get().version.starts_with("Open MPI v4"); }

std::vector<std::string> variable_names() {
  std::vector<std::string> names;
  for (char** entry = ::environ; *entry != nullptr; ++entry)
    names.emplace_back(*entry, std::strcspn(*entry, "="));
  return names;
}

// Other hosts inherit no variables.
std::vector<std::string> variables_to_pass_on() {
  std::vector<std::string> names = variable_names();
  std::erase_if(names, [](const std::string& name) {
    return std::ranges::count(kKernelVariables, name) == 0 && !name.starts_with("NCCL_") &&
           name != "CUDA_VISIBLE_DEVICES" && name != kCudaModuleVariable &&
           name != "LD_LIBRARY_PATH";
  });
  return names;
}

// The word after `phrase`.
std::string word_after(std::string_view line, std::string_view phrase) {
  const std::size_t at = line.find(phrase);
  if (at == std::string_view::npos) return "";
  const std::string_view rest = line.substr(at + phrase.size());
  return std::string(rest.substr(0, rest.find(' ')));
}

}  // namespace

std::string describe_engine() {
  try {
    return fmt::format("{}, from {}", Mpi::get().version, Mpi::get().library.string());
  } catch (const RunError& absence) {
    return fmt::format("none; {}", absence.what());
  }
}

void leave_outer_job() {
  if (std::getenv("PMIX_RANK") == nullptr && std::getenv("PMI_RANK") == nullptr) return;
  for (const std::string& name : variable_names()) {
    const bool is_setting =
        name.starts_with("PMIX_MCA_") || name.ends_with("PREFIX") || name == "PMIX_DESTDIR";
    if ((name.starts_with("PMIX_") || name.starts_with("PMI_")) && !is_setting)
      ::unsetenv(name.c_str());
  }
}

std::vector<Host> parse_hosts(std::string_view list) {
  std::vector<Host> hosts;
  int total = 0;
  for (const std::string& item : split(list, ",")) {
    const std::vector<std::string> parts = split(item, ":");
    const std::int64_t workers = parts.size() == 1 ? 1 : whole_number_in(parts.back()).value_or(0);
    if (parts.size() > 2 || !is_host_name(parts.front()) || workers < 1)
      throw InputError(
          "--hosts: '{}' is not a host with its number of workers; write it like a:4,b:4", item);
    if (workers > kMostWorkers - total)
      throw InputError("--hosts names more than the limit of {} workers", kMostWorkers);
    total += workers;
    const auto known = std::ranges::find(hosts, parts.front(), &Host::name);
    (known != hosts.end() ? *known : hosts.emplace_back(Host{parts.front(), 0})).workers += workers;
  }
  const auto own = std::ranges::find_if(hosts, is_this_host);
  if (own != hosts.end()) std::rotate(hosts.begin(), own, own + 1);
  return hosts;
}

bool are_all_here(const std::vector<Host>& hosts) {
  return std::ranges::all_of(hosts, is_this_host);
}

SessionFolder::SessionFolder(const fs::path& parent)
    : path_(parent / fmt::format("{}XXXXXX", kSessionPrefix)) {
  remove_abandoned_sessions(parent);
  if (::mkdtemp(path_.data()) == nullptr)
    throw RunError("cannot make a folder in '{}' for the workers: {}; set TMPDIR", parent.string(),
                   last_error());
  ::flock(in_use_.emplace(path_, O_RDONLY | O_DIRECTORY).number(), LOCK_EX);
}

SessionFolder::~SessionFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

MpirunCommand::MpirunCommand(int workers, const std::vector<Host>& hosts,
                             const std::vector<std::string>& arguments)
    : words_{Mpi::get().launcher, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"} {
  set("mpi_yield_when_idle", "1");
  set_for_launcher("odls_base_sigkill_timeout",
                   "0");  // after a loss, the others have nothing to clean up
  set_for_launcher("state_base_verbose",
                   "1");  // only this names a worker that dies while others are started
  if (hosts.empty()) {
    keep_to_this_host();
  } else {
    // So only this host needs ssh access to the others.
    set_for_launcher(has_prrte() ? "plm_ssh_no_tree_spawn" : "plm_rsh_no_tree_spawn", "1");
    // Version 5 ends a worker whose peer is lost. First the cause must be named, and daemons ended.
    if (has_prrte()) set("opal_abort_delay", "5");
  }
  // A part for each host numbers the workers in the hosts' order.
  const std::vector<Host> parts = hosts.empty() ? std::vector{Host{"", workers}} : hosts;
  for (const Host& host : parts) {
    if (&host != parts.data()) words_.emplace_back(":");
    words_.insert(words_.end(), {"-n", std::to_string(host.workers), "-x", Launched::kVariable});
    words_.insert(words_.end(),
                  {"-x", fmt::format("{}={}", Mpi::kLibraryVariable, Mpi::get().library.string())});
    if (!hosts.empty())
      words_.insert(words_.end(), {"--host", fmt::format("{}:{}", host.name, host.workers)});
    for (const std::string& name : variables_to_pass_on())
      words_.insert(words_.end(), {"-x", name});
    words_.push_back(fs::read_symlink("/proc/self/exe"));
    words_.insert(words_.end(), arguments.begin(), arguments.end());
  }
}

void MpirunCommand::set(const char* name, const std::string& value) {
  words_.insert(words_.end(), {"--mca", name, value});
}

void MpirunCommand::set_for_launcher(const char* name, const std::string& value) {
  words_.insert(words_.end(), {has_prrte() ? "--prtemca" : "--mca", name, value});
}

// One host needs only shared memory; probing for networks takes time, and ssh may be missing.
void MpirunCommand::keep_to_this_host() {
  const bool is_new = has_prrte();
  set("pml", "ob1");
  set("btl", is_new ? "self,sm" : "self,vader");
  set_for_launcher("plm", is_new ? "ssh" : "isolated");
  if (is_new) set_for_launcher("plm_ssh_agent", "false");
  // Else it would spread over a scheduler's other hosts.
  set_for_launcher("ras", is_new ? "^slurm,pbs,gridengine" : "^slurm,gridengine");
  if (!is_new) set("oob_tcp_if_include", "lo");  // PRRTE refuses to start with this
  const char* temporary = std::getenv("TMPDIR");
  set_for_launcher(is_new ? "prte_tmpdir_base" : "orte_tmpdir_base",
                   files_.emplace(temporary != nullptr ? temporary : "/tmp").path());
  if (::access("/dev/shm", W_OK) == 0)
    set(is_new ? "btl_sm_backing_directory" : "btl_vader_backing_directory",
        shared_memory_.emplace("/dev/shm").path());
  // Containers often forbid reading another process's memory.
  set(is_new ? "smsc" : "btl_vader_single_copy_mechanism", is_new ? "^cma,knem,xpmem" : "none");
}

MpirunReport MpirunReport::of(const std::string& text) {
  constexpr int kExcerptLines = 8;
  MpirunReport report;
  int lines = 0;
  std::string joined = text;  // PRRTE breaks this sentence
  if (const std::size_t at = joined.find("exited on\nsignal"); at != std::string::npos)
    joined[joined.find('\n', at)] = ' ';
  for (const std::string& line : split(joined, "\n")) {
    if (line.find("] ACTIVAT") != std::string::npos) {
      // As in "ACTIVATE PROC [[JOB,1],WORKER] STATE ABORTED BY SIGNAL", or with "[JOB@1,WORKER]".
      const std::string worker =
          word_after(line, line.find("@1,") != std::string::npos ? "@1," : ",1],");
      if (!report.killed_worker && line.find(" ABORTED BY SIGNAL") != std::string::npos)
        report.killed_worker = whole_number_in(worker.substr(0, worker.find(']')));
      continue;
    }
    if (const auto signal = whole_number_in(word_after(line, "exited on signal "))) {
      report.killed_worker = whole_number_in(word_after(line, "process rank "));
      report.signal = *signal;
    }
    if (line.starts_with("Remote daemon:")) report.lost_host = word_after(line, "on node ");
    if (!line.empty() && !line.starts_with("---") && lines++ < kExcerptLines)
      report.excerpt += "\n  " + line;
  }
  return report;
}

}  // namespace bitflock
