#pragma once

// Included before Highway by every kernel source. The kernels keep vectors in arrays, which the
// sizeless types of SVE and RVV forbid, and pair lanes, which the one-lane target cannot.
#define HWY_DISABLED_TARGETS \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_AVX3_DL)
#define HWY_BROKEN_EMU128 0
