#include "bitflock/fleet/processes.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cctype>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

namespace bitflock {
namespace {

std::string first_line_of(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

std::multimap<pid_t, Descendants::Process> processes_by_parent() {
  std::multimap<pid_t, Descendants::Process> processes;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    if (std::isdigit(entry.path().filename().native().front()) == 0) continue;
    const std::string facts = first_line_of(entry.path() / "stat");  // id (name) state parent ...
    char state = 0;
    pid_t parent = 0;
    if (std::istringstream(facts.substr(facts.rfind(')') + 1)) >> state >> parent)
      processes.insert({parent, {std::stoi(facts), state == 'T'}});
  }
  return processes;
}

}  // namespace

std::string process_name(pid_t process) {
  return first_line_of(fmt::format("/proc/{}/comm", process));
}

void name_this_thread(const char* name) { ::prctl(PR_SET_NAME, name); }

Descendants::Descendants() {
  for (const Process& process : list()) inherited_.insert(process.id);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

Descendants::~Descendants() {
  using namespace std::chrono_literals;
  // One that hangs inside the kernel cannot be ended, and must not take the command with it.
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (auto left = list(); !left.empty() && std::chrono::steady_clock::now() < deadline;
       left = list()) {
    for (const Process& process : left) ::kill(process.id, SIGKILL);
    std::this_thread::sleep_for(2ms);
    for (const Process& process : left) ::waitpid(process.id, nullptr, WNOHANG);
  }
}

std::vector<Descendants::Process> Descendants::list() const {
  const auto processes = processes_by_parent();
  std::vector<Process> found = {{::getpid(), false}};
  for (std::size_t next = 0; next < found.size(); ++next) {
    for (auto [child, end] = processes.equal_range(found[next].id); child != end; ++child) {
      if (!inherited_.contains(child->second.id)) found.push_back(child->second);
    }
  }
  found.erase(found.begin());
  return found;
}

}  // namespace bitflock
