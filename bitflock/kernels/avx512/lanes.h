#pragma once

// Highway 1.0 has neither the 8-bit nor the bfloat16 dot product, so this folder uses intrinsics.

// GCC 12 takes its own placeholders for unused lanes to be mistakes.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include <array>

#include "bitflock/base/random.h"
#include "bitflock/kernels/element.h"

// On each function and lambda. A flag for the whole file would leak into shared inline code.
#define BITFLOCK_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))

namespace bitflock::kernels::avx512 {

using std::int64_t;
using Mask = __mmask16;
inline constexpr int64_t kLanes = 16;

inline Mask first_lanes(int64_t count) {
  return static_cast<Mask>((1U << std::clamp<int64_t>(count, 0, kLanes)) - 1);
}

// Lanes outside the mask are not read, and are zero.

BITFLOCK_AVX512 inline __m512i widened(const std::uint8_t* from, Mask mask) {
  return _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from));
}
BITFLOCK_AVX512 inline __m512i widened(const std::int8_t* from, Mask mask) {
  return _mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(mask, from));
}
/// Its bits.
BITFLOCK_AVX512 inline __m512i widened(const Bfloat16* from, Mask mask) {
  return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from));
}
BITFLOCK_AVX512 inline __m512 load(const Bfloat16* from, Mask mask) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(widened(from, mask), 16));
}
BITFLOCK_AVX512 inline __m512 load(const float* from, Mask mask) {
  return _mm512_maskz_loadu_ps(mask, from);
}

/// As `narrow` rounds, in the lower half of each lane.
BITFLOCK_AVX512 inline __m512i bfloat16_bits(__m512 values) {
  const __m512i bits = _mm512_castps_si512(values);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  return _mm512_srli_epi32(_mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd),
                           16);
}

BITFLOCK_AVX512 inline void store(__m512 values, float* to, Mask mask) {
  _mm512_mask_storeu_ps(to, mask, values);
}
BITFLOCK_AVX512 inline void store(__m512 values, Bfloat16* to, Mask mask) {
  _mm256_mask_storeu_epi16(to, mask, _mm512_cvtepi32_epi16(bfloat16_bits(values)));
}
BITFLOCK_AVX512 inline void store_bytes(__m512i values, void* to, Mask mask) {
  _mm_mask_storeu_epi8(to, mask, _mm512_cvtepi32_epi8(values));
}

/// One word a lane from the lower bits of `part(0)`, `part(1)` and so on.
template <int Parts, class Part>
BITFLOCK_AVX512 inline __m512i joined(Part part) {
  constexpr int kBits = 32 / Parts;
  const __m512i lower = _mm512_set1_epi32((1 << kBits) - 1);
  __m512i words = _mm512_setzero_si512();
#pragma GCC unroll 4
  for (int i = 0; i < Parts; ++i)
    words = _mm512_or_si512(words, _mm512_slli_epi32(_mm512_and_si512(part(i), lower), kBits * i));
  return words;
}

/// Rounds up or down at random, with the odds that keep the mean.
class Dither {
 public:
  /// What the largest value is scaled to, so that none rounds beyond int8.
  static constexpr float kMostSteps = 126.9F;

  BITFLOCK_AVX512 explicit Dither(Key key) {
    std::array<std::uint32_t, kLanes> seeds{};
    for (int64_t lane = 0; lane < kLanes; ++lane)
      seeds[lane] = static_cast<std::uint32_t>(key.with(lane).bits());
    state_ = _mm512_loadu_si512(seeds.data());
  }

  /// Loops should work on a copy of their own, which stays in a register.
  BITFLOCK_AVX512 __m512i round(__m512 steps) {
    // A linear congruential generator, whose upper bits are good enough to dither with.
    state_ = _mm512_add_epi32(_mm512_mullo_epi32(state_, _mm512_set1_epi32(747796405)),
                              _mm512_set1_epi32(1442695041));
    return _mm512_cvtps_epi32(
        _mm512_fmadd_ps(_mm512_cvtepi32_ps(state_), _mm512_set1_ps(0x1p-32F), steps));
  }

 private:
  alignas(64) __m512i state_;
};

/// In values: what passes that compute much for each line of memory ask for early.
inline constexpr int64_t kFetchedAhead = 1024;

/// The steps in one unit, for values up to `largest`. Values too small for that become zero.
inline float steps_per_unit(float largest) {
  return largest > 1e-30F ? Dither::kMostSteps / largest : 0;
}

}  // namespace bitflock::kernels::avx512
