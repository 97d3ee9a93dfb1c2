// Preloaded into a benchmark, this hides AVX-512, VNNI and AMX from it, so that runtimes take the
// kernels of a CPU that has only AVX2. Linux can make CPUID trap, and the handler answers for it.

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool allow_cpuid(bool allowed) { return ::syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed) == 0; }

void answer(int /*signal*/, siginfo_t* /*details*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (std::memcmp(reinterpret_cast<const void*>(registers[REG_RIP]), "\x0f\xa2", 2) != 0) {
    std::signal(SIGSEGV, SIG_DFL);  // a real fault, which now repeats
    return;
  }
  const auto leaf = static_cast<unsigned>(registers[REG_RAX]);
  const auto subleaf = static_cast<unsigned>(registers[REG_RCX]);
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {
    b &= ~0xdc230000U;  // AVX-512 F, DQ, IFMA, PF, ER, CD, BW and VL
    c &= ~0x00005842U;  // VBMI, VBMI2, VNNI, BITALG and VPOPCNTDQ
    d &= ~0x03c0010cU;  // AMX, FP16 and the rest
  }
  if (leaf == 7 && subleaf == 1) a = d = 0;  // AVX-VNNI, bfloat16 and their successors
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

[[gnu::constructor]] void install() {
  struct sigaction action = {};
  action.sa_sigaction = answer;
  action.sa_flags = SA_SIGINFO;
  if (::sigaction(SIGSEGV, &action, nullptr) == 0 && allow_cpuid(false)) return;
  std::perror("this machine cannot trap CPUID");
  std::_Exit(1);
}

}  // namespace
