#include "bitflock/fleet/machine.h"

#include <ATen/Version.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <torch/csrc/api/include/torch/version.h>
#include <unistd.h>

#include <gnu/libc-version.h>
#include <sys/utsname.h>
#include <cstdlib>
#include <fstream>

#include "bitflock/base/digest.h"
#include "bitflock/base/text.h"
#include "bitflock/device/gpu.h"

namespace bitflock {

std::string host_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return host.data();
}

std::string machine_kind() {
  std::string kind;
  std::ifstream first_core("/proc/cpuinfo");
  for (std::string line; std::getline(first_core, line) && !line.empty();) {
    const std::vector<std::string> parts = split(line, ":");
    // Virtual machines give many CPUs one name, and Arm gives none.
    if (parts.front() == "model name") kind.insert(0, parts.back());
    for (const char* key : {"cpu family", "model", "CPU implementer", "CPU part"}) {
      if (parts.front() == key) kind += fmt::format(", {} {}", key, parts.back());
    }
  }
  kind += ", " + at::get_cpu_capability();
  for (const char* variable : kKernelVariables) {
    if (const char* value = std::getenv(variable)) kind += fmt::format(", {}={}", variable, value);
  }
  if (const Gpu* gpu = this_gpu()) kind += ", with the GPU " + gpu->traits().kind;
  return kind.substr(kind.find_first_not_of(", "));
}

// The library that is loaded may be another patch or build than the one that this was compiled for.
// Only the Python package around it says which.
std::string libtorch_version() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&at::get_cpu_capability), &library);
  std::ifstream package(fs::path(library.dli_fname).parent_path() / "../version.py");
  for (std::string line; std::getline(package, line);) {
    const std::vector<std::string> parts = split(line, "'");
    if (parts.size() == 3 && parts.front() == "__version__ =") return parts[1];
  }
  return TORCH_VERSION;
}

std::string system_version() {
  utsname system{};
  ::uname(&system);
  return fmt::format("{} {}, glibc {}", system.sysname, system.release, ::gnu_get_libc_version());
}

const std::string& program_digest() {
  static const std::string program = digest_of_file("/proc/self/exe", "program");
  return program;
}

Facts build_facts() {
  Facts facts;
  facts.add("the version", BITFLOCK_VERSION);
  facts.add("the version of LibTorch", libtorch_version());
  facts.add("the program's digest", program_digest());
  return facts;
}

}  // namespace bitflock
