#pragma once

// What besides its input decides a worker's bits.

#include <array>

#include "bitflock/base/facts.h"

namespace bitflock {

/// These make LibTorch choose other kernels, so a CPU counts as another kind with them.
inline constexpr std::array kKernelVariables = {"ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA",
                                                "DNNL_MAX_CPU_ISA", "MKL_CBWR"};

std::string host_name();

/// The CPU's model and instruction set, and the kind of GPU if one is in use.
std::string machine_kind();

std::string libtorch_version();

/// Of the kernel and the C library.
std::string system_version();
const std::string& program_digest();

/// The version and the digest of this program.
Facts build_facts();

/// The cores that fall to this process, if `local_workers` share the host. At least one.
int cores_for_worker(int local_workers);

}  // namespace bitflock
