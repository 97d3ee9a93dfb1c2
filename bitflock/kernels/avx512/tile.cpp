#include "bitflock/kernels/avx512/tile.h"

#include "bitflock/kernels/avx512/lanes.h"

namespace bitflock::kernels::avx512 {
namespace {

// With intrinsics, GCC copies each sum between registers at every term.
template <Words Kind>
BITFLOCK_AVX512 inline void add_dot(__m512i& sum, __m512i left, __m512i right) {
  if constexpr (Kind == Words::unsigned_left) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  } else if constexpr (Kind == Words::unsigned_right) {
    asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(left), "v"(right));
  } else if constexpr (Kind == Words::bfloat16) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  }
}

template <Words Kind, int Vectors>
BITFLOCK_AVX512 void multiply_vectors(std::span<const Term> terms, Tile& tile) {
  __m512i sums[Vectors * kTileRows];
#pragma GCC unroll 24
  for (__m512i& sum : sums) sum = _mm512_setzero_si512();
  for (const Term term : terms) {
    __m512i right[Vectors];
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) right[v] = _mm512_loadu_si512(tile.right[v] + term.right);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const __m512i left = _mm512_broadcastd_epi32(_mm_loadu_si32(tile.left[r] + term.left));
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) add_dot<Kind>(sums[v * kTileRows + r], left, right[v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Vectors * kTileRows; ++i)
    _mm512_store_si512(tile.sums[i / kTileRows][i % kTileRows], sums[i]);
}

template <Words Kind>
void multiply_words(std::span<const Term> terms, Tile& tile) {
  if (tile.vectors == 1) multiply_vectors<Kind, 1>(terms, tile);
  if (tile.vectors == 2) multiply_vectors<Kind, 2>(terms, tile);
  if (tile.vectors == 3) multiply_vectors<Kind, 3>(terms, tile);
}

}  // namespace

void multiply(Words words, std::span<const Term> terms, Tile& tile) {
  if (words == Words::unsigned_left) multiply_words<Words::unsigned_left>(terms, tile);
  if (words == Words::unsigned_right) multiply_words<Words::unsigned_right>(terms, tile);
  if (words == Words::bfloat16) multiply_words<Words::bfloat16>(terms, tile);
  if (words == Words::float32) multiply_words<Words::float32>(terms, tile);
}

}  // namespace bitflock::kernels::avx512
