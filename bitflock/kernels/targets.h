#pragma once

// Included before Highway by every kernel source. Naming the targets that stay gives the same ones
// with each release of Highway. The kernels keep vectors in arrays, which the sizeless types of SVE
// and RVV forbid, and pair lanes, which the one-lane target cannot.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_BROKEN_EMU128 0
