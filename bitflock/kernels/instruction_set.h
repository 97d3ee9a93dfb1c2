#pragma once

namespace bitflock::kernels {

/// What a CPU has beyond plain vector arithmetic.
struct Cpu {
  bool vnni = false;      // AVX-512's 8-bit dot product
  bool bfloat16 = false;  // its bfloat16 one too
  bool amx = false;       // matrix units, which only oneDNN uses
};

/// This one, less what ATEN_CPU_CAPABILITY or ONEDNN_MAX_CPU_ISA denies to LibTorch. The first call
/// holds the vector kernels to the same limit.
Cpu this_cpu();

/// The one that the vector kernels choose on this CPU, by Highway's name for it.
const char* instruction_set();

}  // namespace bitflock::kernels
