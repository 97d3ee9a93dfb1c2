#include "bitflock/kernels/instruction_set.h"

#include <cstdlib>

#include "bitflock/base/text.h"
#include "bitflock/kernels/targets.h"

#include <hwy/targets.h>

namespace bitflock::kernels {
namespace {

#ifdef __x86_64__
Cpu find_cpu() {
  Cpu cpu;
  if (__builtin_cpu_supports("avx512vnni")) cpu.vnni = true;
  if (__builtin_cpu_supports("avx512bf16")) cpu.bfloat16 = true;
  if (__builtin_cpu_supports("amx-bf16")) cpu.amx = true;
  for (const char* variable : {"ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"}) {
    const char* value = std::getenv(variable);
    const std::string limit = lower_case(value == nullptr ? "" : value);
    // To oneDNN, "default" is no limit; to ATen it is the lowest.
    const bool lowest = limit == "default" && variable[0] == 'A';
    if (lowest || limit == "sse41" || limit == "avx" || limit.starts_with("avx2")) {
      hwy::DisableTargets(lowest ? HWY_AVX3 | HWY_AVX2 | HWY_SSE4 : HWY_AVX3);
      return {};
    }
    if (limit == "avx512_core") cpu.vnni = false;
    if (limit == "avx512_core_vnni") cpu.bfloat16 = false;
    if (limit.starts_with("avx512_core") && limit.find("amx") == std::string::npos) cpu.amx = false;
  }
  cpu.bfloat16 &= cpu.vnni;
  cpu.amx &= cpu.bfloat16;
  return cpu;
}
#else
Cpu find_cpu() { return {}; }
#endif

}  // namespace

Cpu this_cpu() {
  static const Cpu cpu = find_cpu();
  return cpu;
}

const char* instruction_set() {
  this_cpu();
  return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front());
}

}  // namespace bitflock::kernels
